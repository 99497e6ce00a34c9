"""BOOST-MI and BOOST-HMI, against the authors' chains and against plain samplers."""

import anndata as ad
import numpy as np
import pytest
from scipy import integrate, special, stats

import tissues
from svgenes.methods.kernel_free import _hidden_ising as ising
from svgenes.methods.kernel_free import boosthmi
from svgenes.methods.kernel_free._boost import posterior_columns
from svgenes.methods.kernel_free._two_states import fit_states
from tissues import run, toy_reference

SIDE = 10
PLACES = np.stack(np.divmod(np.arange(SIDE**2), SIDE), axis=1).astype(float)
WAVE = np.sin(PLACES[:, 0] / 1.5) * np.cos(PLACES[:, 1] / 2)


def summaries(theta, log_density):
    """The log10 odds of a negative theta, and its mean and standard deviation."""
    mass = special.softmax(log_density)
    mean = mass @ theta
    return np.log10(mass[theta < 0].sum() / mass[theta > 0].sum()), mean, np.sqrt(mass @ (theta - mean) ** 2)


def log_normaliser(thetas, mean_unlike, at):
    """log Z less its value at 0, whose derivative is the mean weight of the edges between unlike labels."""
    return integrate.cumulative_trapezoid(np.interp(at, thetas, mean_unlike), at, initial=0) - np.trapezoid(
        np.interp(at[at < 0], thetas, mean_unlike), at[at < 0]
    )


@pytest.mark.parametrize(("mean", "sd"), [(0.1, 0.3), (-0.7, 0.05), (-1.3, 0.001)])
def test_posterior_integrals_are_those_of_a_normal_however_narrow(mean, sd):
    columns = posterior_columns(lambda theta: -(((theta - mean) / sd) ** 2) / 2, 1, 1e6, 6, 150)
    expected = (special.log_ndtr(-mean / sd) - special.log_ndtr(mean / sd)) / np.log(10)
    assert columns["score"][0] == pytest.approx(expected, rel=0.01)
    assert columns["theta_mean"][0] == pytest.approx(mean, abs=0.02 * sd)
    assert columns["theta_sd"][0] == pytest.approx(sd, rel=0.02)


def test_boostmi_matches_the_authors_labels_and_chains(toy):
    theirs = toy_reference("boostmi")
    ours = run(toy, "boostmi").loc[theirs.index]
    for name in ("n_high", "n_discordant"):
        assert list(ours[name]) == list(theirs[name])
    np.testing.assert_allclose(ours["theta_mean"], theirs["theta_mean"], atol=0.12)


def test_boostmi_matches_a_plain_sampler():
    rng, n_high = np.random.default_rng(0), 35
    fields = WAVE[:, None] * [0, 0.7, 1.5, 3] + rng.normal(size=(SIDE**2, 4))
    labels = (stats.rankdata(-fields, axis=0) <= n_high) * 1.0
    ours = run(ad.AnnData(labels, obsm={"spatial": PLACES}), "boostmi", size_factors=None)

    # Metropolis chains that swap two labels, 16 at each theta.
    adjacent = 1.0 * (np.abs(PLACES[:, None] - PLACES).sum(axis=2) == 1)
    thetas, chains, total = np.linspace(-2, 1, 31), np.arange(31 * 16), 0
    spins = np.tile(2 * labels[:, 0] - 1, (len(chains), 1))
    for step in range(6000):
        a, b = rng.integers(SIDE**2, size=(2, len(chains)))
        change = sum(spins[chains, site] * np.vecdot(spins, adjacent[site]) for site in (a, b)) + 2 * adjacent[a, b]
        swap = (spins[chains, a] != spins[chains, b]) & (rng.random(len(chains)) < np.exp(thetas.repeat(16) * change))
        spins[swap, a[swap]] *= -1
        spins[swap, b[swap]] *= -1
        if step >= 3000 and step % 100 == 0:
            total += (adjacent.sum() - np.vecdot(spins @ adjacent, spins)) / 4 / 30
    theta = np.linspace(-2, 1, 3000)
    log_z = log_normaliser(thetas, total.reshape(-1, 16).mean(axis=1), theta)
    for _, gene in ours.iterrows():
        score, mean, sd = summaries(theta, theta * gene["n_discordant"] - log_z - theta**2 / 2)
        assert gene["score"] == pytest.approx(score, rel=0.1, abs=0.1)
        # Bethe's approximation overstates a strong attraction.
        assert gene["theta_mean"] == pytest.approx(mean, abs=0.5 * sd, rel=0.3)
        assert gene["theta_sd"] == pytest.approx(sd, rel=0.35)


def test_boosthmi_agrees_with_the_authors_chains(toy):
    theirs = toy_reference("boosthmi")
    ours = run(toy, "boosthmi", mask_var=toy.var_names.isin(theirs.index)).loc[theirs.index]
    assert (ours["score"].idxmax(), ours["score"].idxmin()) == (theirs["bf_neg"].idxmax(), theirs["bf_neg"].idxmin())
    assert ((ours["theta_mean"] - theirs["theta_mean"]).abs() < theirs["theta_sd"]).all()


def test_boosthmi_matches_a_plain_sampler(monkeypatch):
    rng, seen = np.random.default_rng(0), []
    counts = rng.poisson(4 * np.exp(WAVE[:, None] * [0, 0.6, 1.2]) * rng.gamma(8, 1 / 8, (SIDE**2, 3)))
    states, graphs, model = boosthmi._states, [], ising.HiddenIsing.of
    monkeypatch.setattr(boosthmi, "_states", lambda *args: seen.append(states(*args)) or seen[0])
    monkeypatch.setattr(ising.HiddenIsing, "of", lambda graph, thetas: graphs.append(graph) or model(graph, thetas))
    ours = run(ad.AnnData(counts * 1.0, obsm={"spatial": PLACES}), "boosthmi", size_factors=None, n_jobs=1, n_fits=0)

    # Gibbs chains for the states, 4 at each theta: without data, and for each gene and ratio of means.
    weights, thetas = graphs[0].toarray(), np.linspace(-2, 2, 33)
    by_gene = np.stack([seen[0].sorting.spread(each).dense for each in seen[0].log_odds], axis=1)
    fields = np.vstack([np.zeros(SIDE**2), *by_gene])
    coupling, fields = np.tile(thetas.repeat(4), len(fields)), fields.repeat(4 * len(thetas), axis=0).T
    spins, total = np.where(fields >= 0, 1, -1).astype(np.float32), 0
    for sweep in range(300):
        for site, noise in enumerate(rng.logistic(size=spins.shape)):
            spins[site] = np.where(fields[site] - coupling * (weights[site] @ spins) > noise, 1, -1)
        if sweep >= 100:
            total += (weights.sum() - ((weights @ spins) * spins).sum(axis=0)) / 4 / 200
    theta = np.linspace(-2, 2, 2000)
    log_z = np.array([log_normaliser(thetas, row, theta) for row in total.reshape(-1, len(thetas), 4).mean(axis=2)])
    for (_, gene), log_weights, given_data in zip(ours.iterrows(), seen[0].log_weights, np.split(log_z[1:], 3)):
        log_likelihood = special.logsumexp(log_weights[:, None] + given_data - log_z[0], axis=0)
        score, mean, sd = summaries(theta, log_likelihood - (theta / 3.5) ** 2 / 2)
        assert gene["score"] == pytest.approx(score, rel=0.15, abs=0.3)
        assert gene["theta_mean"] == pytest.approx(mean, abs=0.5 * sd)


def test_boosthmi_fits_the_published_likelihood():
    rng = np.random.default_rng(0)
    depths, is_high = rng.lognormal(0, 0.3, 4000), rng.random(4000) < 0.5
    mean = depths * np.where(is_high, 6 * np.e, 6)
    counts = rng.negative_binomial(10, 10 / (10 + mean)) * (rng.random(4000) < 0.5) * 1.0
    fits = [fit_states(counts, depths, np.ones(4000), ratio, False) for ratio in (0.5, 1.0, 2.0)]
    assert np.argmax([fit[0] for fit in fits]) == 1
    low, high = (stats.nbinom.pmf(counts, 10, 10 / (10 + m * depths)) + (counts == 0) for m in (6, 6 * np.e))
    np.testing.assert_allclose(special.expit(fits[1][1]), high / (low + high), atol=0.06)


def test_the_estimated_spectrum_gives_the_scores_of_the_exact_one(monkeypatch):
    tissue = tissues.planted(side=26, n_genes=12, n_spatial=2)
    estimated = run(tissue, "boosthmi", size_factors="area")["score"]
    monkeypatch.setattr(ising, "_LARGEST_EXACT_SPECTRUM", 1000)
    np.testing.assert_allclose(estimated, run(tissue, "boosthmi", size_factors="area")["score"], rtol=0.03, atol=0.3)


def test_stopping_the_sweeps_early_keeps_the_scores(monkeypatch):
    tissue = tissues.planted(side=60, n_genes=30, log_mean=(-4, 2))
    early = run(tissue, "boosthmi", size_factors="area")["score"].dropna()
    monkeypatch.setattr(ising, "_SETTLED", 0)
    assert 0 < (early - run(tissue, "boosthmi", size_factors="area")["score"]).abs().max() < 0.02


@pytest.mark.parametrize("method", ["boostmi", "boosthmi"])
def test_uneven_density_is_no_pattern_and_strong_genes_do_not_tie(method):
    tissue = tissues.planted(side=50, n_genes=30, log_mean=(-1, 1.2))
    tissue.obsm["spatial"] **= 2
    assert not run(tissues.shuffled(tissue), method)["significant"].any()
    strongest = run(tissues.planted(side=40, n_genes=20), method)["score"].nlargest(4)
    assert strongest.min() > 20
    assert strongest.is_unique


@pytest.mark.parametrize("method", ["boostmi", "boosthmi"])
def test_a_given_bayes_factor_counts_beside_permutations(tissue, method):
    table = run(tissue, method, n_perms=999)
    limit = table["score"][table["significant"]].median()
    stricter = run(tissue, method, n_perms=999, min_bayes_factor=10 ** (limit + 1e-6))
    assert list(stricter["significant"]) == list(table["significant"] & (table["score"] > limit))
    assert 0 < stricter["significant"].sum() < table["significant"].sum()


def test_boostmi_labels_centred_sparse_genes_as_it_does_uncentred_ones():
    tissue = tissues.planted(log_mean=(-1, 0.5))
    tissue.X = np.log1p(tissue.X.toarray() / tissue.obs[["area"]].to_numpy())
    expected = run(tissue, "boostmi")
    tissue.X = tissue.X - tissue.X.mean(axis=0)
    centred = run(tissue, "boostmi")
    assert set(centred["status"]) == {"ok"}
    np.testing.assert_allclose(centred["score"], expected["score"])


def test_sweeping_only_promising_genes_keeps_boosthmis_scores(monkeypatch):
    tissue = tissues.planted(side=40, n_genes=60, n_spatial=20, log_mean=(-2, 1.5))
    swept = run(tissue, "boosthmi", size_factors="area")["score"].dropna()
    monkeypatch.setattr(boosthmi, "_FEW_VALUES", 0)
    screened = run(tissue, "boosthmi", size_factors="area")["score"].dropna()
    assert (swept > 3).sum() > 3
    assert not np.allclose(screened, swept, atol=1e-3)
    np.testing.assert_allclose(screened, swept, rtol=0.2, atol=0.4)
