# The agent loop that verl runs for each row. `config` takes the settings of `repairgym rollout`.
- name: repairgym
  _target_: repairgym.integrations.verl.RepairAgentLoop
  config:
    max_steps: 50
    max_new_tokens: 4096
    max_observation_chars: 8000
    fail_fast: true
