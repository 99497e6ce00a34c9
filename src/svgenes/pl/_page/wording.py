"""The report's sentences."""

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from numbers import Integral, Real
from typing import Any

import pandas as pd

from svgenes._model.questions import Question
from svgenes._results.run import Run
from svgenes.methods._registry import DEFAULT_METHOD, classes_of

#: In the page's order, each question's title, what its significant genes do, and how to read its chapter.
_QUESTIONS = {
    "overall": (
        "Genes that vary in space",
        "vary in space",
        "The maps show a short list of strong genes, chosen so that each adds a pattern that the others lack. "
        "Yellow is high, dark blue is low, and grey is no counts. "
        "With many spots or cells even a faint pattern is significant, so judge a gene by its rank, effect and map.",
    ),
    "modules": (
        "Modules",
        "",
        "A module is a group of genes that share one pattern. Each map is the smoothed average of a module's genes, "
        "and the genes below it are its strongest ones.",
    ),
    "domains": ("Domains", "", "A domain is a part of the tissue whose spots have similar expression."),
    "domain": (
        "Domains and their markers",
        "mark a domain",
        "A domain is a part of the tissue, and its markers are the genes that are higher there than elsewhere. "
        "Use the markers to work out what each domain is.",
    ),
    "cell_type": (
        "Genes that vary within a cell type",
        "vary in space within a cell type",
        "A gene can have a pattern only because the cells that make it sit together. The genes here differ from place "
        "to place among cells of one type. Each map shows that type alone.",
    ),
    "within": (
        "Genes that vary within a region",
        "vary in space within one label",
        "Each label was tested on its own, and each map shows that label alone.",
    ),
    "locate": (
        "Where genes are high or low",
        "",
        "Each map shows a gene's expression after the noise of counting has been smoothed away. "
        "The workbook lists the regions in which each gene is significantly high or low.",
    ),
    "distance": ("Distance to a structure", "", "The distance is negative inside the structure."),
    "axis": ("Learned axis", "", "This is the axis along which expression changes most."),
    "gradient": (
        "Gradients",
        "",
        "A gene counts only if it follows the axis more closely than an unrelated pattern of the same smoothness "
        "would. One straight axis across one section gives little evidence, so finding few genes is common.",
    ),
    "boundary": ("Genes at boundaries", "step or peak where two domains meet", ""),
    "compare": (
        "Conditions",
        "differ between conditions in how strongly they are patterned",
        "Sections or donors are the replicates. This compares the strength of a gene's pattern, not its average level.",
    ),
}
DEPTH_GUIDE = (
    "Depth is how much RNA was measured in a spot or cell. It follows the tissue's structure, and also folds, tears "
    "and uneven chemistry. If a gene's map only repeats these maps, be wary of it."
)
CONTROL_GUIDE = (
    "The same test was run on copies of your data in which no gene has a pattern of its own, so any gene found there "
    "is a false one. A sound test finds next to none, and gives about 5% of genes a p-value below 0.05."
)
NULL_NAMES = {
    "observed": "Your data",
    "shuffled": "Spots shuffled",
    "depth": "Only depth varies",
    "cell_types": "Only depth and cell types vary",
    "spillover": "Molecules spill into neighbours",
    "background": "Background as the controls show it",
    "proportion_error": "Errors in the proportions",
}
_LIBRARIES = ("anndata", "numpy", "scipy", "numba")


def number(value: Any) -> str:
    """A value for a table or sentence."""
    if pd.isna(value):
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral) or (isinstance(value, Real) and 100 <= abs(float(value)) < 1e9):
        return f"{value:,.0f}"
    return f"{value:.3g}" if isinstance(value, Real) else str(value)


def rounded(value: float) -> str:
    """An end of a colour scale."""
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"


def count(n: int, noun: str) -> str:
    """A number with its noun, such as "1 gene" or "2,000 genes"."""
    return f"{n:,} {noun}{'s' * (n != 1)}"


def listed(names: Sequence[str]) -> str:
    """Names joined as in a sentence."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def sentence(phrase: str) -> str:
    """A recorded note, which starts in lower case and has no full stop."""
    first = phrase.split(" ", 1)[0].rstrip(",:")
    return (phrase[:1].upper() + phrase[1:] if first.isalpha() else phrase).rstrip(".") + "."


def notes_of(run: Run) -> list[str]:
    """What the user was told during a run, a sentence for each thing."""
    phrases = (phrase for note in run.info.notes for phrase in note.removeprefix("svgenes: ").split("; "))
    return list(dict.fromkeys(map(sentence, phrases)))


def place_of(question: Question) -> int:
    """Where a question's chapter comes."""
    return [*_QUESTIONS, question.key].index(question.key)


def title(run: Run) -> str:
    """The heading of a run's chapter."""
    question = run.info.question
    heading = _QUESTIONS[question.key][0] if question.key in _QUESTIONS else sentence(question.name)[:-1]
    return heading if run.info.of_genes else heading.replace("Genes", "Features")


def guide(run: Run) -> str:
    """How to read a run's chapter."""
    question = run.info.question
    text = _QUESTIONS.get(question.key, ("", "", ""))[2] or (question.asks and f"This asks {question.asks}.")
    if run.info.effect and run.info.ranks_genes:
        text += f" The effect is: {run.info.effect[:1].lower()}{run.info.effect[1:]}."
    return text


def overview(shape: tuple[int, int], run: Run, source: str | None) -> str:
    """What the data are."""
    sections = run.tables["libraries"]["library"].nunique() if "libraries" in run.tables else 1
    text = f"{shape[0]:,} spots or cells in {count(sections, 'section')}, and {count(shape[1], 'gene')}"
    return f"{source + ': ' if source else ''}{text}{' or probes' * bool(run.params.get('n_control_probes'))}."


def depth(counts: float, genes: float) -> str:
    """The typical depth."""
    return f"A typical spot or cell has {number(counts)} counts, from {number(genes)} genes."


def controls(run: Run) -> str:
    """What the control probes show."""
    genes = run.tables["genes"]
    if "control" not in genes or not (control := genes["control"]).any():
        return ""
    text = (
        f"There are {count(int(control.sum()), 'control probe')}, which measure no gene and are never counted as one."
    )
    if "effect_above_controls" in genes and (found := genes["significant"]).any():
        above = int((genes["effect_above_controls"][found].astype(float) > 0).sum())
        text += f" Of the {found.sum():,} significant genes, {above:,} have a larger effect than 95% of the controls."
    return text


def _rule(run: Run) -> str:
    rule, genes = run.info.rule, run.tables["genes"]
    if rule.n_top_genes is not None:
        text = f"taking the best {rule.n_top_genes:,}"
    elif genes["pval"].notna().any():
        text = f"at a false discovery rate of {100 * rule.fdr:g}%"
    else:
        text = "by the method's own rule, as it gives no p-values"
    return text + ("" if rule.min_effect is None else f" and an effect of at least {rule.min_effect:g}")


def ranking(run: Run, best: Sequence[str]) -> str:
    """How many genes a run found, and some of them."""
    genes, noun = run.tables["genes"], "gene" if run.info.of_genes else "feature"
    n_tested = int((genes["rank"].notna() & ~genes.get("control", pd.Series(False, genes.index))).sum())
    n_found = int(genes["significant"].sum())
    does = _QUESTIONS.get(run.info.question.key, ("", ""))[1] or "be significant"
    if along := run.params.get("along"):
        does = f"follow '{along}'" + " differently between conditions" * bool(run.params.get("condition_key"))
    found = {0: "none was", 1: "one was"}.get(n_found, f"{n_found:,} were")
    text = f"Of {count(n_tested, 'tested ' + noun)}, {found} found to {does}"
    return f"{text} ({_rule(run)})." + (f" Examples: {listed(best[:6])}." if best else "")


def column_caption(name: str) -> str:
    """What a column of numbers that a tool wrote means, where its name does not say."""
    meanings = {
        "_contamination": "The estimated share of each cell's counts that came from its neighbours",
        "_confidence": "How sure each spot's label is, from 0 to 1",
    }
    return next((meaning for ending, meaning in meanings.items() if name.endswith(ending)), "")


def gene_caption(run: Run, row: pd.Series) -> str:
    """A gene's figures, to stand below its map."""
    parts = [f"rank {number(row['rank'])}"]
    if pd.notna(row["effect"]):
        parts.append(f"effect {row['effect']:.2g}")
    if isinstance(row.get("shape"), str):
        parts.append(row["shape"])
    return ", ".join(parts)


def divided(run: Run, n_labels: int) -> str:
    """The labels that a run gave to the spots."""
    if run.info.question.key not in ("domain", "domains"):
        return f"The spots were given {count(n_labels, 'different label')}."
    return f"The tissue was divided into {n_labels} domains." if n_labels > 1 else "No distinct domains were found."


def shown(run: Run) -> str:
    """For a run that neither ranks genes nor labels anything."""
    return f"The maps show {run.info.question.asks}." if run.info.question.asks else ""


def modules(members: Mapping[str, Sequence[str]]) -> str:
    """The number of modules."""
    if not members:
        return "No group of genes shares a pattern closely enough to form a module."
    n_genes = sum(map(len, members.values()))
    return f"{count(n_genes, 'gene')} fall into {count(len(members), 'module')} of genes that share a pattern."


def negative_control(run: Run) -> str:
    """Whether the calls stand out from those on null copies."""
    found = run.tables["summary"]["n_significant"]
    real, worst = int(found.iloc[0]), int(found.iloc[1:].max()) if len(found) > 1 else 0
    text = f"On copies of the data without any true pattern, the same test ({run.info.title}) found "
    text += f"at most {count(worst, 'gene')}" if worst else "no gene"
    text += f", against {real:,} in the real data."
    if worst > max(2 * run.info.rule.fdr * real, 2):
        text += " That is more than the false discovery rate allows, so trust only the strongest genes."
    return text


def left_out(run: Run) -> list[str]:
    """What the main run inferred, and what it did not test."""
    notes = notes_of(run)
    if "notes" not in run.params:
        notes.append("An earlier version of svgenes made this run, and did not record what it inferred.")
    if "genes" in run.tables:
        genes = run.tables["genes"]
        status = genes["status"][~genes["control"]] if "control" in genes else genes["status"]
        reasons = status.value_counts().drop("ok", errors="ignore")
        notes += [f"Not tested ({reason}): {count(n, 'gene')}." for reason, n in reasons.items() if n]
    return notes


def methods_paragraph(runs: Mapping[str, Run], source: str | None) -> str:
    """A description of every run, for a paper."""
    used = sorted({run.info.version for run in runs.values()})
    text = [f"{source + ' data' if source else 'Data'} were analysed with svgenes {listed(used)}."]
    text += dict.fromkeys(_method_sentence(run) for run in runs.values())
    if any(run.info.method == DEFAULT_METHOD for run in runs.values()):
        text.append(
            "The multiscale score test compares each gene's counts with those expected from the spots' depth, "
            "allowing for overdispersion, and looks for spatial structure in the differences."
        )
    if any("genes" in run.tables and run.tables["genes"]["padj"].notna().any() for run in runs.values()):
        text.append(
            "P-values were adjusted by the procedure of Benjamini and Hochberg "
            "(1995, Journal of the Royal Statistical Society B 57:289)."
        )
    libraries = listed([f"{name} {version(name)}" for name in _LIBRARIES])
    text.append(
        "Data were held in AnnData objects (Virshup et al. 2024, doi:10.21105/joss.04371). "
        f"This report was made under Python {platform.python_version()} with {libraries}."
    )
    return " ".join(text)


def _method_sentence(run: Run) -> str:
    info, params = run.info, run.params
    call = f"svgenes.tl.{info.function}"
    if "summary" in run.tables and "null" in run.tables:
        copies = listed([NULL_NAMES.get(name, name).lower() for name in run.tables["summary"].index[1:]])
        return f"As a negative control, the test was repeated on null copies of the data ({copies}; {call})."
    if "module" in run.tables.get("genes", ()):
        return f"Spatially variable genes were grouped into modules by the correlation of their patterns ({call})."
    drawn = ""
    if "n_domains" in params:
        drawn = "Spatial domains were found by clustering the spots' spatially smoothed expression"
        if "genes" not in run.tables:
            return f"{drawn} ({call}, method '{params.get('method')}')."
        drawn += ", in half of the spots, so that markers could be tested in the other half. "
    if not (info.ranks_genes and "genes" in run.tables):
        return f"We determined {info.question.asks or info.question.name} with {call}."
    text = f"{drawn}We tested {info.question.asks or 'the genes'}"
    if info.groups_from and not drawn:
        text += f" (labels: {info.groups_from})"
    if info.joins_sections and "libraries" in run.tables:
        text += f" in each of {run.tables['libraries']['library'].nunique()} sections"
    cited = _cited(run)
    text += f" with {cited}{call}{')' * bool(cited)}"
    if info.selection.covariates:
        text += f", adjusting for {listed(info.selection.covariate_names)}"
    seed = "" if params.get("n_perms") is None else f", with {params['n_perms']:,} permutations"
    return f"{text}{seed}, and called genes {_rule(run)}."


def _cited(run: Run) -> str:
    """The method's name and an open bracket with its source; empty if the run has no method."""
    if run.info.method in (None, run.info.function):
        return ""
    try:
        classes = classes_of(str(run.info.method))
    except ValueError:  # A user's own method.
        return f"{run.info.title} ("
    info = next(iter(classes.values())).info
    return f"{run.info.title} ({info.citation}; " if info.is_published else f"the {info.name.lower()} score test ("
