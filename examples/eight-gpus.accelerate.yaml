# The four training processes of eight-gpus.toml. Its `parallelism` shards the model, so no plugin is set here.
# They take the first four GPUs. `gpu_ids` would hide the others from the vLLM server.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
mixed_precision: "no"
