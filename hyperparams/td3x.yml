# rl-zoo3's default settings for --algo td3x. Where a key is absent, TD3X's own default holds.

# The strong preset.
default: &default
  policy: MlpPolicy
  n_timesteps: 1_000_000
  learning_starts: 5_000
  learning_rate: {start: 0.001, end: 0.00005}
  schedule_half_life: 50_000
  cooldown: 0.2
  train_freq: 8
  gradient_steps: -1
  batch_size: 128
  tau: 0.03
  horizon_growth: 2
  n_steps: 2
  pessimism: auto
  target_policy_noise: 0.1
  target_noise_clip: 0.25
  exploration_noise: auto
  exploration_correlation: 0.35
  prioritized_replay: pal
  recency_bias: {start: 0, end: 2.5}
  normalize_rewards: true
  saturation_penalty: 0.001
  saturation_limit: .inf
  policy_kwargs: >-
    dict(net_arch=dict(pi=[128, 128], qf=[160, 160, 160]), activation_fn=nn.ELU,
    normalize_observations=True, critic_forecasts=True, critic_layer_norm="first", critic_gain=2.0)

# Run through rl-zoo3. docs/zoo.md has the returns.

LunarLanderContinuous-v3: &light
  policy: MlpPolicy
  n_timesteps: 300_000
  learning_starts: 5_000
  learning_rate: 0.001
  batch_size: 128
  tau: 0.01
  n_steps: 3
  prioritized_replay: pal
  normalize_rewards: true
  saturation_penalty: 0.001
  exploration_noise: 0.2
  exploration_correlation: 0.7
  policy_kwargs:
    net_arch: {pi: [64, 64], qf: [128, 128]}
    normalize_observations: true
    critic_layer_norm: true

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 20_000
  learning_starts: 1_000
  learning_rate: lin_0.003
  batch_size: 128
  tau: 0.02
  gamma: 0.98
  n_steps: 3
  policy_delay: 1
  target_policy_noise: 0.1
  normalize_rewards: true
  saturation_penalty: 0.01
  exploration_noise: 0.2
  policy_kwargs: {net_arch: [128, 128], normalize_observations: true}

# Only noise that pushes one way for a while ever reaches the flag.
MountainCarContinuous-v0:
  <<: *light
  n_timesteps: 40_000
  learning_starts: 1_000
  exploration_noise: 0.6
  exploration_correlation: 0.97

# Run as a study. docs/presets.md has the returns.

HalfCheetah-v4: &measured
  <<: *default
  n_timesteps: 300_000
Hopper-v4: *measured
Walker2d-v4: *measured
Ant-v4: *measured
BipedalWalker-v3: *measured

# Not run.

Humanoid-v4: *measured
HalfCheetah-v5: *measured
Hopper-v5: *measured
Walker2d-v5: *measured
Ant-v5: *measured
Humanoid-v5: *measured
HumanoidStandup-v4: *default
HumanoidStandup-v5: *default

BipedalWalkerHardcore-v3:
  <<: *default
  n_timesteps: 10_000_000

# A stroke pays off hundreds of steps later.
Swimmer-v4: &swimmer
  <<: *default
  gamma: 0.9999
Swimmer-v5: *swimmer

InvertedPendulum-v4: &small
  <<: *default
  n_timesteps: 300_000
  learning_starts: 1_000
InvertedPendulum-v5: *small
InvertedDoublePendulum-v4: *small
InvertedDoublePendulum-v5: *small
Reacher-v4: *small
Reacher-v5: *small
Pusher-v4: *small
Pusher-v5: *small
