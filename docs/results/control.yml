# The strong preset on DeepMind Control, on seeds that it was not tuned with there. Each step is two of the env's.
# The references are the highest possible returns. The published ones are SimbaV2's, over 10 seeds, worked out from
# github.com/DAVIAN-Robotics/SimbaV2. Run this from the repository's root.
steps: 100_000
seeds: [50, 51, 52]
eval_every: 5000
eval_episodes: 5

tasks:
  quadruped-run:
    <<: &control {env: "examples.control_suite:Control", reference: 1000}
    env_kwargs: {name: quadruped-run}
    published: {1e5: [844, 65]}
  fish-swim:
    <<: *control
    env_kwargs: {name: fish-swim}
    published: {1e5: [673, 105]}
  walker-run:
    <<: *control
    env_kwargs: {name: walker-run}
    published: {1e5: [764, 17]}
  hopper-hop:
    <<: *control
    env_kwargs: {name: hopper-hop}
    published: {1e5: [141, 86]}
  cheetah-run:
    <<: *control
    env_kwargs: {name: cheetah-run}
    published: {1e5: [802, 92]}
  finger-turn_hard:
    <<: *control
    env_kwargs: {name: finger-turn_hard}
    published: {1e5: [640, 139]}
  reacher-hard:
    <<: *control
    env_kwargs: {name: reacher-hard}
    published: {1e5: [936, 92]}
  acrobot-swingup:
    <<: *control
    env_kwargs: {name: acrobot-swingup}
    published: {1e5: [240, 57]}
  cartpole-swingup_sparse:
    <<: *control
    env_kwargs: {name: cartpole-swingup_sparse}
    published: {1e5: [438, 424]}
  pendulum-swingup:
    <<: *control
    env_kwargs: {name: pendulum-swingup}
    published: {1e5: [766, 271]}

variants:
  strong: {preset: strong}
