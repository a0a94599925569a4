# Minutes of training to a return. It needs the bench extra, and an idle machine.
# The peers have rl-zoo3's settings for these tasks, but for CrossQ's critics, which are 2,048 wide there.
steps: 1_000_000
minutes: 13
seeds: [60, 61, 62]
eval_every: 2000
eval_episodes: 3

tasks:
  Walker2d-v4: {goal: 2000}
  HalfCheetah-v4: {goal: 4000}

variants:
  TD3X strong: {preset: strong}
  SBX CrossQ:
    settings: {algorithm: "sbx:CrossQ", learning_starts: 5000, policy_kwargs: {net_arch: [256, 256]}}
  SB3 SAC:
    settings: {algorithm: "stable_baselines3:SAC", learning_starts: 10_000}
  SB3 TD3:
    settings: {algorithm: "peers:td3_with_noise", noise_std: 0.1, learning_starts: 10_000}
