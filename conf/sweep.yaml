# How `train -m` chooses its jobs, and where it runs them. All other settings go to the jobs.
defaults:
  - search: grid
  - launcher: basic
