"""Control probes and antibodies are recognised by their names, and genes of similar names are not."""

import anndata as ad
import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from svgenes._read.controls import read_controls
from svgenes._read.modalities import read_modalities

CONTROLS = ["NegControlProbe_1", "BLANK_0006", "Blank-2", "negprb3", "antisense_PROKR2"]
ANTIBODIES = ["CD3_TotalSeqB", "ADT_CD4", "CD8-protein", "prot:CD19", "adt_CD3_adt"]
GENES = ["Blnk", "Negr1", "Adtrp", "Leprot", "xBlank-1", "Protein", "a_adtx", "", "ß-µ"]


@given(st.permutations([*CONTROLS, *ANTIBODIES, *GENES]))
def test_each_name_is_judged_by_itself(names):
    table = ad.AnnData(np.ones((1, len(names))), var=pd.DataFrame(index=names))
    control = read_controls(table)
    assert set(table.var_names[control]) == set(CONTROLS)
    assert set(table.var_names[read_modalities(table, control)["antibodies"]]) == set(ANTIBODIES)
