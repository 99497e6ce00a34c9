"""Connected regions of marked sites."""

from svgenes._runtime.jit import kernel
from svgenes._types import BoolArray, IntArray

#: The (row, column) steps to those of a pixel's eight neighbours that come before it, column by column.
EARLIER_PIXELS = ((-1, 0), (-1, -1), (0, -1), (1, -1))


@kernel
def label_regions(marked: BoolArray, earlier: IntArray, labels: IntArray, sizes: IntArray) -> None:
    """Label each marked site with the first site of its region, at which ``sizes`` holds its size; others get -1.

    ``earlier`` lists each site's neighbours with a lower index, or -1.
    """
    for site in range(len(marked)):
        labels[site], sizes[site] = -1, 0
        if not marked[site]:
            continue
        labels[site] = root = site
        for slot in range(earlier.shape[1]):
            other = earlier[site, slot]
            if other < 0 or labels[other] < 0 or labels[other] == root:
                continue
            while labels[other] != other:
                labels[other] = labels[labels[other]]
                other = labels[other]
            labels[max(root, other)] = min(root, other)
            root = min(root, other)
        labels[site] = root
    for site in range(len(marked)):
        if marked[site]:
            labels[site] = labels[labels[site]]
            sizes[labels[site]] += 1
