# One process, on the first GPU or else on the CPU. train.py picks the precision by itself.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
gpu_ids: "0"
mixed_precision: "no"
use_cpu: false
