"""The contract between the engine and a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from svgenes._checks import require_choice, require_number
from svgenes._model.section import Genes, Section
from svgenes._types import Array, Block, BoolArray, Columns, FloatArray, IntArray

Category = Literal["overall", "cell_type", "domain"]
Family = Literal["multiscale", "Gaussian process", "non-parametric kernel", "kernel-free", "graph", "regression"]
Test = Literal["dependence", "fixed effect", "random effect", "Bayesian", "ranking only"]

#: ``(genes, orders) -> genes x orders`` statistics, higher being more spatial. ``genes`` are columns of the block;
#: under ``orders[k]``, spot ``i``'s normalised values move to position ``orders[k, i]``.
ShuffledStatistic: TypeAlias = Callable[[IntArray, IntArray], FloatArray]

OK = "ok"


@dataclass(frozen=True, kw_only=True)
class Info:
    """What the engine, the catalogue and the contract tests know about a method."""

    #: What users pass as ``method=``; also the name of the method's file.
    key: str
    #: The published spelling, which resolves to the key, as do the ``aliases``.
    name: str
    aliases: tuple[str, ...] = ()
    category: Category = "overall"
    family: Family
    test: Test
    #: The null hypothesis, in a phrase.
    null: str
    citation: str
    #: What ``effect`` measures; None if the method reports none.
    effect: str | None = None
    #: Whether ``score`` gives ``log_pval`` without permutations.
    pvalues: bool = True
    #: Permutations to run when the user sets no ``n_perms``.
    default_perms: int | None = None
    #: Whether values that are not counts are refused.
    needs_counts: bool = False
    #: Whether normalised values are turned back into counts for it, where they prove to have been counts.
    prefers_counts: bool = False
    #: Whether it takes cell-type labels as ``Section.cell_types``, with the unlabelled cells, and not as proportions.
    reads_labels: bool = False
    #: Whether its published preprocessing adjusts for depth. Every method does when ``depth_source`` is not "auto".
    adjusts_depth: bool = True
    #: Whether, though it normalises, over 15% of flat genes get p < 0.05 on the benchmark's uneven depth maps.
    depth_lingers: bool = False
    #: Whether it takes the user's graph, and the options (each None by default) that ask for a graph of its own.
    graph: bool = False
    graph_options: tuple[str, ...] = ()
    #: Whether it works on a lattice, and so bins scattered cells.
    lattice: bool = False
    covariates: bool = False
    three_d: bool = True
    #: Whether turning the tissue leaves the results as they are.
    rotation_invariant: bool = True
    #: Whether a gene's score or p-value depends on which other genes are tested.
    pools_genes: bool = False
    min_spots: int = 10
    max_spots: int | None = None

    @property
    def is_published(self) -> bool:
        """Whether it has a preprocessing of its authors' to keep, beside this package's depth."""
        return self.citation != "This package"


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A frozen dataclass of options, with an :class:`Info` and the steps that it needs.

    The engine calls ``survey``, ``prepare``, ``score`` and ``finish`` in that order for each section, with BLAS on one
    thread and numpy's floating-point warnings off. ``score`` runs on several threads, or in other processes: it must
    leave the state and the block unchanged, and the state must pickle. Several small sections may be in work at once.
    """

    info: ClassVar[Info]

    def survey(self, section: Section, genes: Genes) -> Any:
        """Compute what needs all genes first, such as size factors or a pooled dispersion."""
        return None

    def prepare(self, section: Section, survey: Any) -> Any:
        """Do the geometry, once per section, and return the state that the later steps share."""
        return section

    @abstractmethod
    def score(self, state: Any, block: Block) -> Columns:
        """Turn a block of genes, none of them constant, into columns with one value per gene.

        These names have a meaning; any other column is passed on to the user.

        ``score``
            Required. Higher is more spatial; it must not saturate. NaN marks a failed fit.
        ``log_pval``
            The natural logarithm of a valid p-value.
        ``effect``
            The size of the pattern.
        ``status``
            ``"ok"``, or why the gene was not tested; see :func:`status_where`.
        ``passes``
            A published filter that a significant gene must pass as well. Given by group, a gene passes if it does so in
            a group whose p-value is below ``fdr`` over the number of groups.
        ``selected``
            The published rule that calls genes where there are no p-values.
        ``group_<name>``
            Genes x ``section.groups``, for the table by group, where the same names have the same meaning.
        ``_<name>``
            Of any shape, for ``finish`` alone.
        """

    def finish(self, state: Any, columns: Columns) -> Columns:
        """Pool across the section's tested genes: all of those whose status is ok."""
        return columns

    def explain(
        self, state: Any, results: Columns, read: Callable[[IntArray], Block]
    ) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        """Return further tables by name, each as pieces whose columns are arrays or single values.

        ``results`` has a row for every gene of the matrix, and ``read`` gives the genes at ascending positions. Such
        positions in a column ``gene``, and the section's own in a column ``spot``, are stored as names. A column
        ``group`` holds indices into the section's groups.
        """
        return {}

    def shuffled(self, state: Any, block: Block) -> ShuffledStatistic:
        """Return the block's bare statistic as a function of the spots' order. Overriding this enables ``n_perms``."""
        raise NotImplementedError

    def describe(self, state: Any) -> Mapping[str, Any]:
        """Return what to record with the run: scalars, arrays with one value per spot, or DataFrames as tables."""
        return {}

    def block_size(self, section: Section) -> int:
        """Return the number of genes to score at a time; a block should take well under a second."""
        return int(np.clip(2**21 // section.n_spots, 1, 256))

    @property
    def default_perms(self) -> int | None:
        """The permutations to run, with these options, when the user sets no ``n_perms``."""
        return self.info.default_perms

    @property
    def needs_histology(self) -> bool:
        """Whether, with these options, the method reads the tissue image."""
        return False

    @classmethod
    def can_shuffle(cls) -> bool:
        """Whether the method takes ``n_perms``."""
        return cls.shuffled is not Method.shuffled

    @property
    def options(self) -> dict[str, Any]:
        """The options by name."""
        return {option.name: getattr(self, option.name) for option in fields(self)}

    def require_choice(self, option: str, choices: Collection[object]) -> None:
        """Refuse, in ``__post_init__``, an option that is none of ``choices``."""
        require_choice(option, getattr(self, option), choices)

    def require_number(self, option: str, *, above: float = 0, at_most: float = np.inf, whole: bool = False) -> None:
        """Refuse, in ``__post_init__``, an option that is no number in the range, nor a None that its type allows."""
        value = getattr(self, option)
        if value is not None or "None" not in str(self.__dataclass_fields__[option].type):
            require_number(option, value, above=above, at_most=at_most, whole=whole)


def status_where(*reasons: tuple[BoolArray, str]) -> Array:
    """Build a ``status`` column from (condition, reason) pairs; the first that holds for a gene is reported."""
    return np.select([condition for condition, _ in reasons], [reason for _, reason in reasons], OK)
