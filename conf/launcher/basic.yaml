# One job after the other, each with the whole machine.
kind: local
jobs: 1
