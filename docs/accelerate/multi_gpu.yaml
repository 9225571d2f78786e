# One machine with several GPUs. train.py picks bf16 or fp16 by itself.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4  # one for each GPU
gpu_ids: all
mixed_precision: "no"
use_cpu: false
