# How `train -m` chooses its jobs. All other settings go to the jobs.
defaults:
  - search: grid
