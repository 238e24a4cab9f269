"""Fitting the router from cluster centres."""

from collections.abc import Callable

import torch
from torch import Tensor

from polydomain.discovery.boundaries import refine_assignments_em, refine_centers_lvq
from polydomain.discovery.grouping import UNASSIGNED, ClusterStatistics, group_clusters
from polydomain.models.router import NOVEL, Router, find_nearest

_CLASS_SAMPLE_SIZE = 48
_MIN_POINTS_PER_CENTER = 5
_RADIUS_QUANTILE, _RADIUS_MARGIN = 0.98, 1.3


def build_single_domain_router(feature_dim: int) -> Router:
    """Return a router that assigns every point to domain 0."""
    return Router(torch.zeros(1, feature_dim), torch.tensor([0]), torch.tensor([torch.inf]))


def build_template_router(template_count: int) -> Router:
    """Return a router for points that are template indices, or -1 for a novel image."""
    domain_ids = torch.arange(template_count)
    return Router(domain_ids[:, None].float(), domain_ids, torch.full((template_count,), 0.5))


def fit_discovered_router(
    points: Tensor,
    centers: Tensor,
    base_router: Router | None,
    *,
    labelled_mask: Tensor,
    new_sample_mask: Tensor,
    get_class_probabilities: Callable[[Tensor], Tensor],
    min_support: int,
    max_domains: int,
    merge: bool,
) -> Router:
    """Group clusters into domains, and fit a router to those domains.

    Args:
        points: Projected embeddings, one row per sample.
        centers: Centres of the new clusters.
        base_router: In an update, the base model's router. Its centres keep their domain ids.
        labelled_mask: True for samples that have a label.
        new_sample_mask: True for samples that the base model has not seen.
        get_class_probabilities: Maps indices into `points` to class probabilities.
        min_support: Minimum number of samples in a new domain.
        max_domains: Number of domains above which distinct groups are merged too.
        merge: Whether to merge groups that are not well separated.
    """
    existing_ids = torch.full((len(centers),), UNASSIGNED)
    if base_router is not None:
        centers = torch.cat([base_router.centers, centers])
        existing_ids = torch.cat([base_router.domain_ids, existing_ids])
    _, cluster_assignments = find_nearest(points, centers)
    counts = cluster_assignments.bincount(minlength=len(centers))
    cluster_members = cluster_assignments.argsort(stable=True).split(counts.tolist())
    sampled_indices = [indices[:_CLASS_SAMPLE_SIZE] for indices in cluster_members]
    sampled_probabilities = get_class_probabilities(torch.cat(sampled_indices)).split(
        [len(indices) for indices in sampled_indices]
    )
    points_float64 = points.double()
    class_fractions = torch.stack(
        [probabilities.double().mean(0) for probabilities in sampled_probabilities]
    ).nan_to_num()
    statistics = ClusterStatistics(
        counts=counts.numpy().copy(),
        sums=torch.stack([points_float64[indices].sum(0) for indices in cluster_members]).numpy(),
        outer_product_sums=torch.stack(
            [points_float64[indices].T @ points_float64[indices] for indices in cluster_members]
        ).numpy(),
        class_counts=(class_fractions * counts[:, None]).numpy(),
        labelled_counts=torch.stack(
            [labelled_mask[indices].sum() for indices in cluster_members]
        ).numpy(),
        new_counts=torch.stack(
            [new_sample_mask[indices].sum() for indices in cluster_members]
        ).numpy(),
    )
    domains = torch.from_numpy(
        group_clusters(
            statistics,
            existing_ids.numpy(),
            min_support=min_support,
            max_domains=max_domains,
            merge=merge,
        )
    )
    # No group has `min_support` samples: use a single domain.
    if (domains == UNASSIGNED).all():
        domains = torch.zeros_like(domains)
    assigned_mask = domains[cluster_assignments] != UNASSIGNED
    points = points[assigned_mask]
    cluster_assignments = cluster_assignments[assigned_mask]
    new_sample_mask = new_sample_mask[assigned_mask]
    point_domains = domains[cluster_assignments]
    # Previously seen samples keep the domain that the base router assigns.
    if base_router is not None:
        base_domains = base_router(points)
        refined_domains = torch.where(
            new_sample_mask | (base_domains == NOVEL), point_domains, base_domains
        )
    else:
        refined_domains = (
            refine_assignments_em(points, point_domains, centers, domains)
            if merge
            else point_domains
        )
    new_ids = slice(int(existing_ids.max()) + 1, int(domains.max()) + 1)
    lacks_support = refined_domains.bincount(minlength=new_ids.stop)[new_ids] < min_support
    return _fit_router(
        points,
        cluster_assignments,
        point_domains if lacks_support.any() else refined_domains,
        base_router,
    )


def fit_supervised_router(points: Tensor, centers: Tensor, domains: Tensor) -> Router:
    """Fit a router to `domains`, the known domain id of each point."""
    return _fit_router(points, find_nearest(points, centers)[1], domains, None)


def _fit_router(
    points: Tensor, cluster_assignments: Tensor, domains: Tensor, base_router: Router | None
) -> Router:
    """Fit one centre per (domain, cluster) pair.

    The lowest cluster indices refer to `base_router`'s centres, which are kept unchanged.
    """
    means, center_domains = (
        ([*base_router.centers], base_router.domain_ids.tolist()) if base_router else ([], [])
    )
    frozen_count = len(means)
    for domain in domains.unique().tolist():
        domain_points = points[domains == domain]
        domain_assignments = cluster_assignments[domains == domain]
        counts = domain_assignments.bincount()
        # Skip small clusters: a centre at an outlier would extend the domain over empty space.
        min_count = min(_MIN_POINTS_PER_CENTER, int(counts.max()))
        for cluster_index in torch.nonzero(counts >= min_count).flatten():
            if cluster_index >= frozen_count or center_domains[cluster_index] != domain:
                means.append(domain_points[domain_assignments == cluster_index].mean(0))
                center_domains.append(domain)
    centers, domain_ids = torch.stack(means), torch.tensor(center_domains)
    if len(set(center_domains)) > 1:
        centers = refine_centers_lvq(points, domains, centers, domain_ids, frozen_count)
    return _fit_novelty_radii(centers, domain_ids, points, domains)


def _fit_novelty_radii(
    centers: Tensor, center_domains: Tensor, points: Tensor, domains: Tensor
) -> Router:
    """Return a router with a novelty radius for each of `centers`."""
    radii = torch.empty(len(centers))
    for domain in center_domains.unique():
        # Append one centre, so that a domain without points still has a distance.
        domain_points = torch.cat(
            [points[domains == domain], centers[center_domains == domain][:1]]
        )
        distances, cluster_assignments = find_nearest(
            domain_points, centers[center_domains == domain]
        )
        # A centre in a sparse region gets a larger radius than the domain-wide one.
        center_radii = [
            compute_novelty_radius(distances[cluster_assignments == cluster_index])
            for cluster_index in range(int((center_domains == domain).sum()))
        ]
        radii[center_domains == domain] = torch.tensor(center_radii).clamp_min(
            compute_novelty_radius(distances)
        )
    return Router(centers, center_domains, radii)


def compute_novelty_radius(distances: Tensor, quantile: float = _RADIUS_QUANTILE) -> float:
    """Return the novelty threshold: `quantile` of `distances`, with a margin."""
    rank = round(quantile * len(distances))
    return _RADIUS_MARGIN * (float(distances.kthvalue(rank).values) if rank else 0.0) + 1e-3
