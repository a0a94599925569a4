# What each of 15 changes adds to the paper's settings. The seed took no part in choosing them.
# The references are the TD3 paper's returns at a million steps.
steps: 100_000
seeds: [110]
eval_every: 5000
eval_episodes: 3

tasks:
  HalfCheetah-v4: {reference: 9533}
  Hopper-v4: {reference: 3305}
  Walker2d-v4: {reference: 4565}
  Ant-v4: {reference: 4185}

variants:
  paper: {preset: paper}

factors:
  Narrow, deeper layers: {policy_kwargs: {net_arch: {pi: [128, 128], qf: [160, 160, 160]}}}
  ELU: {policy_kwargs: {activation_fn: ELU}}
  Batch of 128: {batch_size: 128}
  Falling learning rate: {learning_rate: {start: 1e-3, end: 1e-4, end_fraction: 1}}
  Falling noise: {exploration_noise: {start: 0.2, end: 0.05, end_fraction: 1}}
  gamma of 0.995: {gamma: 0.995}
  tau of 0.01: {tau: 0.01}
  Half the smoothing: {target_policy_noise: 0.1, target_noise_clip: 0.25}
  3-step returns: {n_steps: 3}
  Normalised observations: {policy_kwargs: {normalize_observations: true}}
  Forecasts: {policy_kwargs: {critic_forecasts: true}}
  Recency bias: {recency_bias: 2}
  Normalised rewards: {normalize_rewards: true}
  PAL: {prioritized_replay: pal}
  Saturation penalty: {saturation_penalty: 1e-3}
