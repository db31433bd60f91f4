#!/usr/bin/env bash
# GRPO with verl 0.9 on every weight of an 8B model, on two nodes of eight 80 GB GPUs. It has not run on GPUs.
#
# On every node:   pip install "verl[vllm]" repairgym && repairgym doctor
# On the first:    ray start --head --disable-usage-stats
# On the others:   ray start --address FIRST:6379
# On the first:    examples/verl/train.sh tasks.jsonl held-out.jsonl /shared/run [verl's overrides]
#
# Every node must see the run's folder under the same path. The same command resumes.
set -euo pipefail
[ $# -ge 3 ] || { echo "Usage: $0 TASKS HELD_OUT FOLDER [OVERRIDE...]" >&2; exit 2; }
mkdir -p -- "$3"
out=$(realpath -- "$3")
[ -e "$out/train.parquet" ] || repairgym tasks convert --format verl --out "$out/train.parquet" -- "$1"
[ -e "$out/held-out.parquet" ] || repairgym tasks convert --format verl --out "$out/held-out.parquet" -- "$2"
[ -e "$out/agents.yaml" ] || cp -- "$(dirname -- "$0")/agents.yaml" "$out/"

settings=(
  data.train_files="'$out/train.parquet'"
  data.val_files="'$out/held-out.parquet'"
  data.train_batch_size=32
  data.max_prompt_length=4096
  data.max_response_length=28672
  # The loop moves the rest of a long prompt into the response, so no task has to be left out.
  data.filter_overlong_prompts=false

  # DeepSWE's loss: leave-one-out advantages, a higher upper clip, and no KL term.
  algorithm.adv_estimator=rloo
  algorithm.use_kl_in_reward=false
  actor_rollout_ref.actor.use_kl_loss=false
  actor_rollout_ref.actor.clip_ratio_high=0.28
  actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-sum-norm
  algorithm.rollout_correction.rollout_is=token

  actor_rollout_ref.model.path=Qwen/Qwen3-8B
  actor_rollout_ref.actor.optim.lr=1e-6
  actor_rollout_ref.actor.ppo_mini_batch_size=32
  actor_rollout_ref.actor.use_dynamic_bsz=true
  actor_rollout_ref.actor.ppo_max_token_len_per_gpu=32768

  actor_rollout_ref.rollout.name=vllm
  actor_rollout_ref.rollout.n=8
  actor_rollout_ref.rollout.tensor_model_parallel_size=1
  actor_rollout_ref.rollout.gpu_memory_utilization=0.6
  actor_rollout_ref.rollout.max_model_len=32768
  actor_rollout_ref.rollout.calculate_log_probs=true
  actor_rollout_ref.rollout.agent.agent_loop_config_path="'$out/agents.yaml'"
  # verl spreads these processes over the nodes, and each starts its episodes' sandboxes where it runs.
  actor_rollout_ref.rollout.agent.num_workers=16

  trainer.nnodes=2
  trainer.n_gpus_per_node=8
  trainer.total_training_steps=200
  trainer.save_freq=10
  trainer.test_freq=20
  trainer.project_name=repairgym
  trainer.experiment_name=grpo
  trainer.logger='[console]'
  trainer.default_local_dir="'$out/checkpoints'"
)
exec python -m verl.trainer.main_ppo "${settings[@]}" "${@:4}"
