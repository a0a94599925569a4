"""``python -m sb3_td3x``."""

from sb3_td3x.experiments.cli import main

if __name__ == "__main__":
    main()
