"""Whether a higher or a lower value of a metric is better."""

import re
from collections.abc import Mapping
from typing import Any

_LOWER = {
    "loss", "error", "err", "cost", "penalty", "regret", "distance", "divergence", "deviance", "residual", "mistake",
    "mae", "mse", "rmse", "nmse", "nrmse", "msle", "rmsle", "mape", "smape", "wmape", "mase", "medae", "rmsd", "sse",
    "l1", "l2", "huber", "logcosh", "pinball", "hinge", "crps", "brier", "ece", "hamming", "misclassification",
    "perplexity", "ppl", "nll", "bpc", "bpd", "bpb", "ce", "bce", "xent", "entropy", "crossentropy", "kl", "kld",
    "wer", "cer", "ter", "der", "eer", "fpr", "fnr", "levenshtein", "fid", "kid", "fvd", "lpips", "mmd", "emd",
    "wasserstein", "hausdorff", "hd", "assd", "chamfer", "epe", "mpjpe", "ade", "fde", "absrel", "silog", "latency",
}  # fmt: skip
_HIGHER = {
    "accuracy", "acc", "top", "precision", "recall", "sensitivity", "specificity", "tpr", "tnr", "f1", "f2", "fbeta",
    "fscore", "auc", "auroc", "auprc", "ap", "map", "mar", "iou", "miou", "jaccard", "dice", "pq", "mcc", "kappa", "r2",
    "correlation", "pearson", "spearman", "similarity", "psnr", "ssim", "snr", "sdr", "pesq", "stoi", "bleu", "rouge",
    "meteor", "chrf", "cider", "ndcg", "mrr", "hit", "pck", "reward", "likelihood", "elbo",
}  # fmt: skip
# These may turn a metric round, as in "accuracy_drop" or "one_minus_dice".
_REVERSING = {
    "neg", "negative", "minus", "inverse", "inv", "reciprocal", "complement", "drop", "gap", "diff", "difference",
    "delta", "change", "decrease", "reduction", "gain", "improvement", "degradation", "std", "variance", "ratio",
}  # fmt: skip
_SCORING = ("reduce", "update", "compute")


def stated_by(metric: Any) -> bool | Mapping[str, bool] | None:
    """The metric's `higher_is_better`, unless it only inherits that from a class that scores in another way."""
    for owner in (metric, *type(metric).__mro__):
        declared = getattr(owner, "__dict__", {})
        if "higher_is_better" in declared:
            return metric.higher_is_better
        if owner is not metric and any(method in declared for method in _SCORING):
            break
    return None


def is_higher_better(key: str, metrics: Mapping[str, object]) -> bool | None:
    """For a logged key without its data set's name. None where nothing tells."""
    name = max((name for name in metrics if f"{key}/".startswith(f"{name}/")), key=len, default="")
    stated, rest, usual = stated_by(metrics.get(name)), key.removeprefix(name).lstrip("/"), _by_name(key)
    if isinstance(stated, Mapping):
        stated = stated.get(rest, stated.get(rest.partition("/")[0]))
    elif not name and usual is not None:
        # The key may be the loss's or a hook's, and not one of the metric named "".
        return usual
    return usual if stated is None else bool(stated)


def _by_name(key: str) -> bool | None:
    """The first part that tells, as later ones name classes."""
    for part in key.split("/"):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part)
        found = re.findall(r"[a-z0-9]+", f"{part} {spaced}".lower())
        words = {form for word in found for form in (word, word.rstrip("0123456789"), word.removesuffix("s"))}
        costs = {word for word in words - {"gloss"} if word.endswith(("loss", "losses", "error", "errors"))}
        is_lower, is_higher = bool(costs or words & _LOWER), bool(words & _HIGHER)
        if found and found[0] in ("neg", "negative"):
            return False if "likelihood" in words else None
        # The last word says what the value is, as in "dice_loss".
        if found and found[-1] in costs:
            return False
        if is_lower or is_higher:
            is_unclear = (is_lower and is_higher) or words & _REVERSING or re.search(r"\b1 ?-", part)
            return None if is_unclear else is_higher
    return None
