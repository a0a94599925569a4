"""``python -m sb3_td3x export``: finds a saved model and its normalisation statistics."""

import importlib
from pathlib import Path

import yaml

from sb3_td3x import TD3X
from sb3_td3x.export import writer
from sb3_td3x.observations.preprocessing import Preprocessing
from sb3_td3x.persistence.files import to_read
from sb3_td3x.persistence.format1 import read_vec_normalize
from sb3_td3x.settings import SCHEDULED

NO_STATISTICS = "none"
OPTIONS = " This command takes --import MODULE and --trust."
# What only training uses, and so need not be readable.
NOT_NEEDED = dict.fromkeys(SCHEDULED, 0.0) | dict.fromkeys(("action_noise", "replay_buffer_class", "ep_info_buffer"))
NOT_NEEDED |= {"replay_buffer_kwargs": None, "verbose": 0}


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


def _read_statistics(path: Path) -> Preprocessing:
    with path.open("rb") as file:
        return read_vec_normalize(file, str(path))


def _was_normalized(settings: Path) -> bool:
    """rl-zoo3's own reader would run the code in its file, which holds an OrderedDict's list of pairs."""
    (pairs,) = yaml.load((settings / "config.yml").read_bytes(), yaml.BaseLoader)
    return str(dict(pairs).get("normalize", "false")).lower() not in ("false", "null", "")


def _find_preprocessing(model: TD3X, file: Path, statistics: str | None) -> Preprocessing:
    recorded, settings = model.preprocessing, _zoo_settings(file.parent)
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
    return _read_statistics(settings / "vecnormalize.pkl") if _was_normalized(settings) else Preprocessing()


def run(source: Path, output: Path, vec_normalize: str | None, modules: list[str], trust: bool) -> None:
    try:
        for module in modules:
            importlib.import_module(module)
        file = _model_file(source)
        model = TD3X.load(file, device="cpu", custom_objects=NOT_NEEDED, trust=trust)
        preprocessing = _find_preprocessing(model, file, vec_normalize)
        interface = writer.write(output, model.policy, preprocessing, model.predict)
    except (ValueError, OSError, ImportError, yaml.YAMLError) as error:
        raise SystemExit(f"{error}{OPTIONS if 'trust=True' in str(error) else ''}") from None
    print(f"Wrote {output} from {file}, {'with' if preprocessing.scalings() else 'without'} VecNormalize's statistics.")
    print(*interface, sep="\n")
