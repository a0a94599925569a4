# rl-zoo3's default settings for --algo td3x. Where a key is absent, TD3X's own default holds.

default: &default
  policy: MlpPolicy
  n_timesteps: 1_000_000
  learning_starts: 10_000

# Run on three seeds. docs/zoo.md has the returns.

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

# Not run. These follow the TD3 paper and rl-zoo3's settings for SB3's TD3.

BipedalWalker-v3:
  <<: *default
  buffer_size: 200_000
  gamma: 0.98

BipedalWalkerHardcore-v3:
  <<: *default
  n_timesteps: 10_000_000
  learning_rate: lin_7e-4

# MuJoCo

Ant-v4: *default
Ant-v5: *default
HalfCheetah-v4: *default
HalfCheetah-v5: *default
Hopper-v4: *default
Hopper-v5: *default
Walker2d-v4: *default
Walker2d-v5: *default

Humanoid-v4: &humanoid
  <<: *default
  n_timesteps: 2_000_000
Humanoid-v5: *humanoid
HumanoidStandup-v4: *humanoid
HumanoidStandup-v5: *humanoid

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
