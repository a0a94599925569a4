# What each candidate for the strong preset adds to a small, plain TD3. The seed is for tuning, and stays out of any
# final report. The references are the TD3 paper's returns at a million steps.
steps: 80_000
seeds: [100]
eval_every: 8000
eval_episodes: 5

tasks:
  HalfCheetah-v4: {reference: 9533}
  Walker2d-v4: {reference: 4565}

variants:
  small:
    settings:
      learning_rate: 3e-4
      critic_learning_rate: 5e-4
      learning_starts: 5000
      batch_size: 128
      exploration_noise: 0.1
      policy_kwargs: {net_arch: {pi: [128, 128], qf: [192, 192]}}

factors:
  3-step returns: {n_steps: 3}
  Normalised observations: {policy_kwargs: {normalize_observations: true}}
  Normalised rewards: {normalize_rewards: true}
  LayerNorm in the critics: {policy_kwargs: {critic_layer_norm: true}}
  PAL: {prioritized_replay: pal}
  Saturation penalty of 0.001: {saturation_penalty: 1e-3}
  Noise correlation of 0.7: {exploration_correlation: 0.7}
  Noise of 0.2: {exploration_noise: 0.2}
  ELU: {policy_kwargs: {activation_fn: ELU}}
  Critics of 144x144x144: {policy_kwargs: {net_arch: {qf: [144, 144, 144]}}}
  Actor of 256x256: {policy_kwargs: {net_arch: {pi: [256, 256]}}}
  Learning rates of 0.001: {learning_rate: 1e-3, critic_learning_rate: 1e-3}
  tau of 0.02: {tau: 0.02}
  Half the smoothing: {target_policy_noise: 0.1, target_noise_clip: 0.25}
