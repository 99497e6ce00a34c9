"""The questions that runs answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    """What a run asks. A tool that has a question of its own declares it in its own file."""

    key: str
    #: What the question is called, in lower case.
    name: str
    #: Completes "It asks ...".
    asks: str
    #: The data argument that names the groups of spots, if it is asked of each group.
    argument: str | None = None
    #: The flag that the newest answer sets in ``var``, and the prefix of its other columns there.
    flag: str | None = None
    prefix: str = ""


#: The questions of ``detect``. A method's category is one of the first three.
QUESTIONS = {
    question.key: question
    for question in (
        Question("overall", "overall", "whether a gene varies in space", None, "spatially_variable", "svg_"),
        Question(
            "cell_type",
            "cell-type-specific",
            "whether a gene varies in space within a cell type",
            "cell_type_key",
            "cell_type_variable",
            "svg_cell_type_",
        ),
        Question(
            "domain", "domain marker", "whether a gene marks a domain", "domain_key", "domain_marker", "svg_domain_"
        ),
        Question(
            "within",
            "variable within a label",
            "whether a gene varies in space among the spots of one label",
            "within",
            "variable_within",
            "svg_within_",
        ),
    )
}
