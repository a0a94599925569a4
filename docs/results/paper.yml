# The experiments of Fujimoto et al. (2018): its learning curves, its Table 2 on Hopper, and its Figures 1 and 2.
# The references are the TD3 row of that table.
seeds: [0, 1, 2]
eval_every: 10_000
eval_episodes: 10

tasks:
  InvertedPendulum-v4: &small
    steps: 100_000
    settings: {learning_starts: 1000}
  InvertedDoublePendulum-v4: *small
  Reacher-v4: *small
  Hopper-v4:
    steps: 1_000_000
    settings: {learning_starts: 1000}
    reference: 3305
    value_episodes: 5
  Walker2d-v4:
    steps: 1_000_000
    settings: {learning_starts: 1000}
    reference: 4565
  HalfCheetah-v4: {steps: 1_000_000, reference: 9533}
  Ant-v4: {steps: 1_000_000, reference: 4185}

variants:
  paper: {preset: paper}
  ddpg: &ablation {preset: ddpg, tasks: [Hopper-v4], steps: 300_000}
  no_delay: {<<: *ablation, preset: no_delay}
  no_smoothing: {<<: *ablation, preset: no_smoothing}
  no_clipped_double_q: {<<: *ablation, preset: no_clipped_double_q}
  ddqn_ac: {<<: *ablation, preset: ddqn_ac}
  dq_ac: {<<: *ablation, preset: dq_ac}
