# The strong preset with some of its settings taken out, and what each adds back. LayerNorm is not in the preset.
# The reference is the TD3 paper's return at a million steps.
steps: 64_000
seeds: [110]
eval_every: 3200
eval_episodes: 3

tasks:
  Ant-v4: {reference: 4185}

variants:
  bare:
    preset: strong
    settings:
      learning_starts: 5000
      learning_rate: 5e-4
      exploration_noise: 0.1
      gamma: 0.99
      tau: 0.005
      recency_bias: 0
      policy_kwargs: {critic_forecasts: false}

factors:
  Forecasts: {policy_kwargs: {critic_forecasts: true}}
  Recency bias of 2: {recency_bias: 2}
  Falling learning rate: {learning_rate: {start: 1e-3, end: 1e-4}}
  Falling noise: {exploration_noise: {start: 0.2, end: 0.05}}
  gamma of 0.995: {gamma: 0.995}
  tau of 0.01: {tau: 0.01}
  LayerNorm in the critics: {policy_kwargs: {critic_layer_norm: true}}
