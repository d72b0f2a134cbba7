# One SLURM job each, requeued after a time limit or a pre-emption. Needs the slurm extra.
# Any other parameter of submitit's can be added: +launcher.mail_type=FAIL.
kind: slurm # where the jobs run
jobs: auto # how many jobs are in the queue at once; auto is all

timeout_min: 240 # the time limit of a job, in minutes
signal_delay_s: 120 # seconds of warning before the limit: enough for a validation, a step and a save
max_num_timeout: 100 # the most requeues after a time limit

# What each job asks for. null leaves it to the cluster.
partition: null # sbatch's --partition
account: null # sbatch's --account
qos: null # sbatch's --qos
constraint: null # sbatch's --constraint
nodes: 1 # machines for each job
tasks_per_node: 1 # one task uses all of its GPUs; on several nodes, ask for a task a GPU
gpus_per_node: null # GPUs on each machine
cpus_per_task: 8 # cores for each task
mem_gb: null # gigabytes of memory on each machine
setup: [] # shell commands to run first, such as "module load cuda"
additional_parameters: {} # further options of sbatch
