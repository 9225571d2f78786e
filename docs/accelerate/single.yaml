# One process, on the first visible GPU or else on the CPU. train.py picks the precision by itself.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
gpu_ids: all  # any other value would overwrite your CUDA_VISIBLE_DEVICES
mixed_precision: "no"
use_cpu: false
