# One SLURM job each, requeued after a time limit or a pre-emption. Needs the slurm extra.
# Any other parameter of submitit's can be added: +launcher.mail_type=FAIL.
kind: slurm
jobs: auto # in the queue at once; auto is all

timeout_min: 240
signal_delay_s: 120 # before the limit: time enough for a validation, a step and a save
max_num_timeout: 100 # requeues after a time limit

# What each job asks for. null leaves it to the cluster.
partition: null
account: null
qos: null
constraint: null
nodes: 1
tasks_per_node: 1 # one task uses all of its GPUs; on several nodes, ask for a task a GPU
gpus_per_node: null
cpus_per_task: 8
mem_gb: null
setup: [] # shell commands to run first, such as "module load cuda"
additional_parameters: {} # further options of sbatch
