"""``make test-cortex``: exported headers control Pendulum from an emulated Cortex-M4, over its serial port.

Prints the table in docs/export.md. It needs Debian's qemu-system-arm, gcc-arm-none-eabi and libnewlib-arm-none-eabi.
"""

import subprocess
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

from sb3_td3x import TD3X, preset

# For Arm's MPS2 board with the AN386 image. It answers each observation with an action and two measurements.
FIRMWARE = """
#include <stdint.h>
#include "policy.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define UART 0x40004000
#define SYSTICK 0xE000E010
#define PAINT 0xA5A5A5A5u

static policy_state state;

__attribute__((noinline)) static void serve(void) {
    float observation[POLICY_OBSERVATION_SIZE];
    struct { float action[POLICY_ACTION_SIZE]; uint32_t ticks, stack; } reply;
    volatile uint32_t *top, *word;
    int (*volatile act)(policy_state *, const float *, float *) = policy_act;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    policy_reset(&state);
    for (;;) {
        for (unsigned i = 0; i < sizeof observation; i++) {
            while (!(REGISTER(UART + 4) & 2)) {}
            ((uint8_t *)observation)[i] = (uint8_t)REGISTER(UART);
        }
        for (word = top - 1024; word < top; word++) *word = PAINT;
        reply.ticks = REGISTER(SYSTICK + 8);
        act(&state, observation, reply.action);
        reply.ticks = (reply.ticks - REGISTER(SYSTICK + 8)) & 0xFFFFFF;
        for (word = top - 1024; word < top && *word == PAINT; word++) {}
        reply.stack = (uint32_t)(4 * (top - word));
        for (unsigned i = 0; i < sizeof reply; i++) {
            while (REGISTER(UART + 4) & 1) {}
            REGISTER(UART) = ((uint8_t *)&reply)[i];
        }
    }
}

void start(void) {
    REGISTER(0xE000ED88) |= 0xF << 20; /* Turn the FPU on. */
    REGISTER(UART + 16) = 16, REGISTER(UART + 8) = 3;
    REGISTER(SYSTICK + 4) = 0xFFFFFF, REGISTER(SYSTICK) = 5;
    serve();
}

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))0x20010000, start};
"""
LAYOUT = """
ENTRY(start)
SECTIONS { .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } .data 0x20000000 : { *(.data*) } .bss : { *(.bss*) } }
"""
COMPILE = """arm-none-eabi-gcc -std=c99 -O2 -Wall -Wextra -Wdouble-promotion -Werror -mcpu=cortex-m4 -mthumb
    -mfloat-abi=hard -mfpu=fpv4-sp-d16 -nostartfiles --specs=nano.specs -Wl,--gc-sections -T layout.ld firmware.c -lm"""
# With -icount, an instruction takes 1 ns of the board's time, so a tick of its 25 MHz clock is 40 of them.
EMULATE = (
    "qemu-system-arm -M mps2-an386 -icount shift=0 -display none -monitor none -nic none -serial stdio -kernel a.out"
)
INSTRUCTIONS_PER_TICK = 40
NETWORKS = {
    "32 x 32, ReLU": {"net_arch": [32, 32], "normalize_observations": True},
    "128 x 128, ELU, as in `strong`": preset("strong")["policy_kwargs"],
    "400 x 300, ReLU, the default": {"normalize_observations": True},
}


def earned(controller):
    env, total = gym.make("Pendulum-v1"), 0
    observation, _ = env.reset(seed=0)
    for _ in range(200):
        observation, reward, *_ = env.step(controller(observation))
        total += reward
    return total


def measure(model, folder):
    model.export(folder / "policy.h")
    (folder / "firmware.c").write_text(FIRMWARE)
    (folder / "layout.ld").write_text(LAYOUT)
    subprocess.run(COMPILE.split(), cwd=folder, check=True)
    text, data, bss = map(int, subprocess.check_output(["arm-none-eabi-size", folder / "a.out"]).split()[6:9])
    replies, state = [], None

    def on_board(observation):
        board.stdin.write(observation.tobytes())
        board.stdin.flush()
        replies.append(np.frombuffer(board.stdout.read(12), "<f4,<u4,<u4")[0].item())
        return np.float32(replies[-1][:1])

    def on_host(observation):
        nonlocal state
        action, state = model.predict(observation, state)
        return action

    with subprocess.Popen(EMULATE.split(), cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as board:
        try:
            returns = earned(on_board), earned(on_host)
        finally:
            board.kill()
    np.testing.assert_allclose(*returns, rtol=1e-3)
    _, ticks, stack = map(max, zip(*replies, strict=True))
    sizes = (text + data, data + bss, stack, ticks * INSTRUCTIONS_PER_TICK)
    return [*(f"{size:,}" for size in sizes), *(f"{total:.3f}" for total in returns)]


if __name__ == "__main__":
    print("| Actor | Flash | RAM | Stack | Instructions | Return on the board | With `predict` |\n|---|" + "--:|" * 6)
    for name, options in NETWORKS.items():
        model = TD3X("MlpPolicy", "Pendulum-v1", history=6, policy_kwargs=options, seed=0, device="cpu").learn(500)
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join([name, *measure(model, Path(folder))]), "|", flush=True)
