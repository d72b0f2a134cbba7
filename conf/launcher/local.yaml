# Jobs side by side on this machine, each on GPUs or cores of its own.
kind: local # where the jobs run
jobs: auto # how many jobs run at once; auto is as many as fit
