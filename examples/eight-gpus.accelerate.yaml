# The four training processes of eight-gpus.toml. Its `parallelism` shards the model, so no plugin is set here.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
gpu_ids: 0,1,2,3
mixed_precision: "no"
