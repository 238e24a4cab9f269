"""Train the branch of one document type, on its labelled and unlabelled images together."""

import copy
from typing import TYPE_CHECKING

from polydomain.documents.crops import IGNORED
from polydomain.models.manifest import BranchStatus
from polydomain.models.patch_scorer import get_scorer
from polydomain.models.stored_state import get_stored_state
from polydomain.pipeline.patches.pools import MIN_POOL_SIZE, gather_pool, get_positive_index
from polydomain.training.adaptation import AdaptationResult
from polydomain.training.patches.fitting import fit_patch_branch
from polydomain.training.patches.task import Schedule

if TYPE_CHECKING:
    from polydomain.pipeline.stages.adapt import AdaptationContext, DomainSpec

_DEFAULT_STEPS, _DEFAULT_LEARNING_RATE = 800, 4e-3
_MIN_GENERATED_AUC = 0.75


def train_type_branch(
    stage: str, spec: "DomainSpec", context: "AdaptationContext"
) -> AdaptationResult:
    """Without adaptation, only the labelled images train."""
    job, store, worker = context.job, context.loader.store, context.worker
    has_train_label = spec.has_domain_label
    samples, settings = job.samples, job.config.adapt
    is_enabled = settings.method != "none" and settings.steps != 0
    mask = spec.mask & store.is_available & ~samples.is_holdout
    mask &= is_enabled | samples.is_trainable | has_train_label
    if (count := int(mask.sum())) < MIN_POOL_SIZE:
        if not is_enabled:
            return AdaptationResult(BranchStatus.DISABLED, "not adapted: adaptation is turned off")
        message = (
            f"not adapted: available image count is {count}, below the minimum {MIN_POOL_SIZE}"
        )
        return AdaptationResult(BranchStatus.TOO_FEW_IMAGES, message)

    template = context.network.templates.list_templates()[spec.domain_id]
    pool = gather_pool(job, store, template, mask, has_train_label)
    branch = copy.deepcopy(spec.initial_branch)
    if not len((scorer := get_scorer(branch)).template):
        scorer.set_template(template.channels)
    schedule = Schedule(
        _DEFAULT_STEPS if settings.steps == "auto" else settings.steps or _DEFAULT_STEPS,
        settings.batch_size,
        _DEFAULT_LEARNING_RATE if settings.learning_rate == "auto" else settings.learning_rate,
        "adapt",
    )
    positive_index = get_positive_index(job)
    calibration = fit_patch_branch(stage, branch, [pool], schedule, positive_index, worker)

    fractions = [1 - calibration.forged_fraction] * 2
    fractions[positive_index] = calibration.forged_fraction
    auc, label_count = calibration.generated_auc, int((pool.labels != IGNORED).sum())
    is_source = samples.is_trainable[mask].sum() >= min(job.config.discovery.min_support, count / 2)
    failure = f"it misses generated edits: their AUC is {auc:.2f}, below {_MIN_GENERATED_AUC}"
    return AdaptationResult(
        BranchStatus.FINETUNED if is_source else BranchStatus.ADAPTED,
        f"trained on {len(pool.labels):,} documents ({label_count:,} labelled); "
        f"AUC on generated edits {auc:.2f}",
        get_stored_state(branch),
        None if is_source else fractions,
        failure if auc < _MIN_GENERATED_AUC else None,
    )
