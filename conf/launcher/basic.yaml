# One job after the other, each with the whole machine.
kind: local # where the jobs run
jobs: 1 # how many jobs run at once
