# Trials of the strong preset. These seeds are for tuning, and stay out of any final report.
# The references are the TD3 paper's returns at a million steps.
steps: 100_000
seeds: [100]
eval_every: 5000
eval_episodes: 5

tasks:
  HalfCheetah-v4: {reference: 9533}
  Hopper-v4: {reference: 3305}
  Walker2d-v4: {reference: 4565}
  Ant-v4: {reference: 4185}

variants:
  strong: {preset: strong}
