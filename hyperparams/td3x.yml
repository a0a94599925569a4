# rl-zoo3's default settings for --algo td3x. Where a key is absent, TD3X's own default holds.
# The values follow the TD3 paper and rl-zoo3's settings for SB3's TD3. They have not been tuned for TD3X.

default: &default
  policy: MlpPolicy
  n_timesteps: 1_000_000
  learning_starts: 10_000

Pendulum-v1:
  <<: *default
  n_timesteps: 20_000
  learning_starts: 1_000
  buffer_size: 200_000
  gamma: 0.98

# Only noise that pushes one way for a while ever reaches the flag.
MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 300_000
  learning_starts: 100
  noise_type: ornstein-uhlenbeck
  noise_std: 0.5

LunarLanderContinuous-v3: &box2d
  <<: *default
  n_timesteps: 300_000
  buffer_size: 200_000
  gamma: 0.98

BipedalWalker-v3:
  <<: *box2d
  n_timesteps: 1_000_000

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
