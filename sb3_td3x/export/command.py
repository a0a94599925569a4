"""``python -m sb3_td3x export``: finds a saved model and its normalisation statistics."""

import pickle
from pathlib import Path

from rl_zoo3.utils import get_saved_hyperparams
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x import TD3X
from sb3_td3x.export import writer
from sb3_td3x.persistence.files import to_read
from sb3_td3x.preprocessing import Preprocessing, describe, present

NO_STATISTICS = "none"


def _zoo_settings(folder: Path) -> Path | None:
    """rl-zoo3 keeps a run's settings and statistics in a folder that is named after the env, as its last model is."""
    return next((file.parent for file in folder.glob("*/config.yml") if file.with_name("args.yml").exists()), None)


def _model_file(source: Path) -> Path:
    if not (file := to_read(source, ".zip")).is_dir():
        return file
    settings = _zoo_settings(source)
    if settings is None or not (file := source / f"{settings.name}.zip").exists():
        models = sorted(str(path) for path in source.glob("**/*.zip"))[:5]
        raise ValueError(f"{source} is not the folder of a finished rl-zoo3 run. Name a run or a model: {models}")
    return file


def _read_statistics(file: Path) -> Preprocessing:
    try:
        wrapper = pickle.loads(file.read_bytes())
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{file} is no pickle of a VecNormalize: {error}") from None
    if not isinstance(wrapper, VecNormalize):
        raise ValueError(f"{file} holds a {type(wrapper).__name__}, not a VecNormalize.")
    return describe([wrapper])


def _find_preprocessing(model: TD3X, file: Path, statistics: str | None) -> Preprocessing:
    recorded, settings = present(model), _zoo_settings(file.parent)
    if statistics is not None:
        found = Preprocessing() if statistics == NO_STATISTICS else _read_statistics(Path(statistics))
        found.channels_last = recorded.channels_last if recorded else []
        return found
    if recorded is not None:
        return recorded
    if settings is None:
        raise ValueError(
            f"{file} does not say whether it was trained under VecNormalize. "
            f"Pass --vec-normalize with that wrapper's file, or with {NO_STATISTICS}."
        )
    is_normalized = get_saved_hyperparams(str(settings))[0]["normalize"]
    return _read_statistics(settings / "vecnormalize.pkl") if is_normalized else Preprocessing()


def run(source: Path, output: Path, vec_normalize: str | None) -> None:
    try:
        file = _model_file(source)
        model = TD3X.load(file, device="cpu", verbose=0)
        preprocessing = _find_preprocessing(model, file, vec_normalize)
        inputs = writer.write(model, output, preprocessing)
    except (ValueError, OSError) as error:
        raise SystemExit(str(error)) from None
    print(f"Wrote {output} from {file}, {'with' if preprocessing.scalings else 'without'} VecNormalize's statistics.")
    for key, shape in inputs.items():
        print(f"Input {key or 'observation'}: float32, {' x '.join(map(str, ('batch', *shape)))}")
