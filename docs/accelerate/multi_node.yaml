# Several machines that share the output folder. Start the same command on each, adding its own
# --machine_rank and the first machine's address as --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # one for each GPU, over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
gpu_ids: all
mixed_precision: "no"  # train.py picks bf16 or fp16 by itself
use_cpu: false
