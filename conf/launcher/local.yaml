# Jobs side by side on this machine, each on GPUs or cores of its own.
kind: local
jobs: auto # at once; auto is as many as fit
