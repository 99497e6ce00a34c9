"""Scores and gene sets in the form in which genes are tested."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from svgenes._engine.all_genes import AllGenes, gene_blocks
from svgenes._engine.run import GeneRoles
from svgenes._model.section import Section
from svgenes._model.source import SectionData
from svgenes._read.features import GeneSets, Scores, read_features
from svgenes._read.layout import Spots
from svgenes._read.needs import Needs
from svgenes._read.study import Inputs
from svgenes._stats.blocks import gene_sums
from svgenes._types import Block, BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class _Columns:
    """A gene source of one block."""

    block: Block

    @property
    def n_nonzero(self) -> IntArray:
        return np.diff(self.block.indptr)

    def read(self, genes: IntArray) -> Block:
        return self.block[:, genes]


def read_feature_inputs(spots: Spots, needs: Needs, read_genes: Callable[[Spots, Needs], Inputs]) -> Inputs:
    """The inputs whose "genes" are the selection's features. The depth is still that of the counts."""
    if needs.counts_for:
        raise ValueError(f"{needs.counts_for} needs raw counts, so it cannot test features.")
    features = read_features(spots.table, spots.selection.features)
    needs = replace(needs, prefers_counts=True, published=None)
    if isinstance(features, GeneSets):
        inputs = read_genes(spots, needs)
        pieces = _set_pieces(inputs, features)
        choices = {"members": features.members.to_dict("list")}
    else:
        if spots.selection.mask_var is not None:
            raise ValueError("mask_var chooses genes, and features names scores; pass one of them.")
        if not (scored := spots.used & np.isfinite(features.values).any(axis=1)).any():
            raise ValueError("The features are missing for every selected spot.")
        inputs = read_genes(replace(spots, used=scored), needs)
        pieces, choices = [_score_piece(piece, features) for piece in inputs.pieces], {}
    every = np.ones(len(features.names), bool)
    finite = np.all([every if piece.finite is None else piece.finite for piece in pieces], axis=0)
    roles = GeneRoles(every, finite, ~every, every)
    return replace(
        inputs, genes=features.names, roles=roles, pieces=pieces, others=[], choices=inputs.choices | choices
    )


def _piece(piece: SectionData, section: Section, values: FloatArray) -> SectionData:
    finite = np.asarray(np.isfinite(values).all(axis=0))
    source = _Columns(sparse.csc_array(np.where(finite, values, 0)))
    n_detected = np.count_nonzero(values, axis=1)
    section = section.with_depth(n_genes=values.shape[1], n_detected=n_detected, controls=None)
    return SectionData(section, lambda: nullcontext(source), piece.library, piece.group, finite, values.sum(axis=0))


def _as_scores(section: Section) -> Section:
    """A score is not divided by depth. The default test takes ``totals`` for a covariate instead."""
    totals = None if section.depth_source == "none" else section.depth
    even = np.ones(section.n_spots)
    return section.with_depth(
        is_counts=False, kind="scores", depth=even, depth_source="none", reference=None, totals=totals
    )


def _score_piece(piece: SectionData, scores: Scores) -> SectionData:
    return _piece(piece, _as_scores(piece.section), scores.values[piece.section.rows])


def _set_pieces(inputs: Inputs, sets: GeneSets) -> list[SectionData]:
    """A set is the sum of its genes, each divided by one plus its mean so that abundant genes do not drown the rest."""
    usable = inputs.roles.wanted & inputs.roles.counted & (np.diff(sets.weights.indptr) > 0)
    means = np.zeros(len(usable))
    for piece in inputs.pieces:
        with piece.open() as source:
            genes = AllGenes.of(piece.section, source, usable & piece.finite)
            means[genes.positions] += np.concatenate([[], *genes.map(gene_sums)]) / inputs.choices["n_spots"]
    weights = sparse.diags_array(usable / (1 + np.abs(means))) @ sets.weights
    # In this unit a sum is as noisy as a count of the same mean.
    unit = (weights.power(2).T @ means) / np.maximum(abs(weights).T @ means, 1e-300)
    weights = (weights @ sparse.diags_array(1 / np.where(unit > 0, unit, 1))).tocsr()
    return [_set_piece(piece, weights, usable) for piece in inputs.pieces]


def _set_piece(piece: SectionData, weights: sparse.csr_array, usable: BoolArray) -> SectionData:
    section, sums = piece.section, np.zeros((piece.section.n_spots, weights.shape[1]))
    with piece.open() as source:
        genes = AllGenes.of(section, source, usable & piece.finite)
        for block in gene_blocks(genes.positions, genes.block_size):
            product = (source.read(block) @ weights[block]).tocoo()
            sums[product.coords] += product.data
    if (weights.data >= 0).all() or not section.n_spots:
        return _piece(piece, section, sums)
    # With weights of both signs the sum is no amount, so it is tested as its departure from what depth predicts.
    size = section.depth if section.reference is None else section.reference
    residuals = sums - np.outer(size, sums.sum(axis=0) / size.sum())
    return _piece(piece, _as_scores(section), residuals / np.sqrt(section.depth / section.depth.mean())[:, None])
