"""Directives that write the table of methods, and their reference, from the catalogue."""

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

import svgenes as svg

SUPPORTS = {"graph": "graph", "covariates": "covariates", "three_d": "3D", "permutations": "`n_perms`"}


class MethodTable(SphinxDirective):
    required_arguments = 1
    final_argument_whitespace = True

    def run(self) -> list[nodes.Node]:
        lines = ["| Key | Family | Test | P-values | Adjusts for depth | Takes |", "|---|---|---|---|---|---|"]
        for key, method in svg.get.methods().iterrows():
            if self.arguments[0] in method["category"]:
                takes = [label for column, label in SUPPORTS.items() if method[column]]
                takes += ["normalised values"] * (not method["needs_counts"])
                pvalues = "yes" if method["pvalues"] else "with `n_perms`" if method["permutations"] else "no"
                depth = "partly" if method["depth_lingers"] else "yes" if method["adjusts_depth"] else "no"
                cells = [f"[`{key}`]({key}.md)", method["family"], method["test"], pvalues, depth, ", ".join(takes)]
                lines.append(f"| {' | '.join(cells)} |")
        return self.parse_text_to_nodes("\n".join(lines))


class MethodClasses(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        text = "\n\n".join(f".. autoclass:: svgenes.methods.{method.__name__}" for method in svg.methods.all_methods())
        return self.parse_text_to_nodes(f"```{{eval-rst}}\n{text}\n```")


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("method-table", MethodTable)
    app.add_directive("method-classes", MethodClasses)
    return {"parallel_read_safe": True}
