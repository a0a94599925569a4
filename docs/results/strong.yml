# The strong preset, on seeds that it was not tuned with on these tasks.
# The references are the TD3 paper's returns at a million steps.
steps: 300_000
seeds: [50, 51, 52]
eval_every: 5000
eval_episodes: 3

tasks:
  Ant-v4: {reference: 4185}
  Hopper-v4: {reference: 3305}
  HalfCheetah-v4: {reference: 9533}
  Walker2d-v4: {reference: 4565}
  BipedalWalker-v3: {seeds: [55, 56, 57, 58, 59], steps: 100_000}

variants:
  strong: {preset: strong}
