# The settings of the TD3 paper, for rl-zoo3's --conf-file. A test keeps them equal to preset("paper").

default: &paper
  policy: MlpPolicy
  n_timesteps: 1_000_000
  learning_rate: 0.001
  buffer_size: 1_000_000
  learning_starts: 1_000
  batch_size: 100
  tau: 0.005
  gamma: 0.99
  policy_delay: 2
  target_policy_noise: 0.2
  target_noise_clip: 0.5
  exploration_noise: 0.1
  saturation_limit: .inf
  policy_kwargs:
    net_arch: [400, 300]

# The paper gives these two tasks a longer warm-up.
HalfCheetah-v4: &long_warm_up
  <<: *paper
  learning_starts: 10_000
HalfCheetah-v5: *long_warm_up
Ant-v4: *long_warm_up
Ant-v5: *long_warm_up
