# Two ranks on one machine's CPU, joined by gloo. Accelerate's MULTI_CPU needs MPI, so this asks for
# MULTI_GPU and hides the GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: "-1,-1"
mixed_precision: "no"
use_cpu: false
