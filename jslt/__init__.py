"""Singular learning theory on JAX."""

from jslt import zoo
from jslt.algebra.rlct import rlct
from jslt.chains.run import Chains, run_chains
from jslt.estimators.criteria import singular_bic
from jslt.estimators.results import Estimate
from jslt.estimators.verdict import Problem
from jslt.evidence.basins import local_free_energies
from jslt.evidence.comparison import compare
from jslt.evidence.fit import fit_learning_coefficient
from jslt.evidence.free_energy import FreeEnergyCurve, free_energy_curve
from jslt.evidence.local_wbic import estimate_local_wbic, local_wbic_curve
from jslt.evidence.temperatures import temperature_curve
from jslt.evidence.wbic import estimate_wbic, wbic_curve
from jslt.llc.estimate import estimate_llc
from jslt.posteriors.builders import Posterior, local_posterior, log_posterior, tempered_posterior
from jslt.posteriors.priors import Prior, normal_prior, uniform_prior
from jslt.samplers.full_batch import HMC, MALA, MCLMC, NUTS
from jslt.samplers.kinetic import KineticLangevin
from jslt.samplers.protocol import Info, Sampler
from jslt.samplers.sgld import SGLD, RMSpropSGLD
from jslt.samplers.sgnht import SGNHT
from jslt.workflows.curve_plots import plot
from jslt.workflows.export import to_datatree
from jslt.workflows.plots import plot_diagnostics
from jslt.workflows.profile import Profile, llc_profile

__all__ = [
    "HMC",
    "MALA",
    "MCLMC",
    "NUTS",
    "SGLD",
    "SGNHT",
    "Chains",
    "Estimate",
    "FreeEnergyCurve",
    "Info",
    "KineticLangevin",
    "Posterior",
    "Prior",
    "Problem",
    "Profile",
    "RMSpropSGLD",
    "Sampler",
    "compare",
    "estimate_llc",
    "estimate_local_wbic",
    "estimate_wbic",
    "fit_learning_coefficient",
    "free_energy_curve",
    "llc_profile",
    "local_free_energies",
    "local_posterior",
    "local_wbic_curve",
    "log_posterior",
    "normal_prior",
    "plot",
    "plot_diagnostics",
    "rlct",
    "run_chains",
    "singular_bic",
    "temperature_curve",
    "tempered_posterior",
    "to_datatree",
    "uniform_prior",
    "wbic_curve",
    "zoo",
]
