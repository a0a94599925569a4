# The experiments of Fujimoto et al. (2018): its learning curves, its Table 2 on Hopper, and its Figures 1 and 2.
# The references are the TD3 row of that table. The published points are quoted from the paper's learning curves
# (github.com/sfujim/TD3): the mean and standard deviation of ten seeds, on the -v1 tasks.
seeds: [0, 1, 2]
eval_every: 10_000
eval_episodes: 10

tasks:
  InvertedPendulum-v4:
    steps: 100_000
    settings: {learning_starts: 1000}
    published: {
      10_000: [72, 16], 20_000: [666, 409], 40_000: [1000, 0], 60_000: [1000, 0],
      80_000: [915, 254], 100_000: [1000, 0],
    }
  InvertedDoublePendulum-v4:
    steps: 100_000
    settings: {learning_starts: 1000}
    published: {
      10_000: [657, 99], 20_000: [9314, 2], 40_000: [8253, 2437], 60_000: [7379, 3298],
      80_000: [7341, 3111], 100_000: [7181, 3384],
    }
  Reacher-v4:
    steps: 100_000
    settings: {learning_starts: 1000}
    published: {
      10_000: [-7.5, 0.8], 20_000: [-4.8, 0.2], 40_000: [-5.0, 0.6], 60_000: [-4.4, 0.4],
      80_000: [-4.6, 0.6], 100_000: [-4.6, 0.4],
    }
  Hopper-v4:
    steps: 1_000_000
    settings: {learning_starts: 1000}
    reference: 3305
    value_episodes: 5
    published: {
      100_000: [659, 752], 200_000: [2441, 746], 300_000: [2410, 900], 400_000: [2766, 803],
      500_000: [2933, 682], 600_000: [3048, 670], 700_000: [3263, 535], 800_000: [3332, 579],
      900_000: [3369, 339], 1_000_000: [3391, 378],
    }
  Walker2d-v4:
    steps: 1_000_000
    settings: {learning_starts: 1000}
    reference: 4565
    published: {
      100_000: [770, 586], 200_000: [2421, 872], 300_000: [3335, 957], 400_000: [3736, 907],
      500_000: [4196, 549], 600_000: [4363, 550], 700_000: [4442, 592], 800_000: [4420, 545],
      900_000: [3674, 1746], 1_000_000: [4413, 1030],
    }
  HalfCheetah-v4:
    steps: 1_000_000
    reference: 9533
    published: {
      100_000: [5514, 554], 200_000: [6833, 683], 300_000: [7697, 727], 400_000: [8104, 737],
      500_000: [8444, 826], 600_000: [8733, 856], 700_000: [8945, 823], 800_000: [9053, 762],
      900_000: [9423, 876], 1_000_000: [9567, 833],
    }
  Ant-v4:
    steps: 1_000_000
    reference: 4185
    published: {
      100_000: [586, 185], 200_000: [931, 387], 300_000: [1953, 1014], 400_000: [1889, 715],
      500_000: [2890, 782], 600_000: [3495, 848], 700_000: [3661, 1151], 800_000: [4055, 964],
      900_000: [3677, 759], 1_000_000: [4243, 1098],
    }

variants:
  paper: {preset: paper}
  ddpg: &ablation {preset: ddpg, tasks: [Hopper-v4], steps: 300_000}
  no_delay: {<<: *ablation, preset: no_delay}
  no_smoothing: {<<: *ablation, preset: no_smoothing}
  no_clipped_double_q: {<<: *ablation, preset: no_clipped_double_q}
  ddqn_ac: {<<: *ablation, preset: ddqn_ac}
  dq_ac: {<<: *ablation, preset: dq_ac}
