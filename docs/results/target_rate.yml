# Figure 3 of Fujimoto et al. (2018): DDPG's value estimates at three target rates, with a fixed and a learning policy.
seeds: [0, 1, 2]
steps: 20_000
eval_every: 1000
eval_episodes: 1
settings: {learning_starts: 1000}

tasks:
  Hopper-v4: {value_episodes: 3}

variants:
  fixed, tau=1: {preset: ddpg, settings: {tau: 1, learning_rate: 0, critic_learning_rate: 1e-3}}
  fixed, tau=0.1: {preset: ddpg, settings: {tau: 0.1, learning_rate: 0, critic_learning_rate: 1e-3}}
  fixed, tau=0.01: {preset: ddpg, settings: {tau: 0.01, learning_rate: 0, critic_learning_rate: 1e-3}}
  learning, tau=1: {preset: ddpg, settings: {tau: 1}}
  learning, tau=0.1: {preset: ddpg, settings: {tau: 0.1}}
  learning, tau=0.01: {preset: ddpg, settings: {tau: 0.01}}
