# The strong preset, on seeds that took no part in choosing it. Nor did the last two tasks.
# The references are the TD3 paper's returns at a million steps.
steps: 300_000
seeds: [0, 1, 2]
eval_every: 5000
eval_episodes: 3

tasks:
  HalfCheetah-v4: {reference: 9533}
  Hopper-v4: {reference: 3305}
  Walker2d-v4: {reference: 4565}
  Ant-v4: {reference: 4185}
  Humanoid-v4: {seeds: [0, 1]}
  BipedalWalker-v3:

variants:
  strong: {preset: strong}
  paper: # For its pace on the same machine. paper.yml has more seeds.
    preset: paper
    seeds: [0]
    tasks: [HalfCheetah-v4, Hopper-v4, Walker2d-v4, Ant-v4]
