"""Singular learning theory on JAX."""

from jslt.chains.run import Chains, run_chains
from jslt.estimators.results import Estimate
from jslt.estimators.verdict import Problem
from jslt.evidence.free_energy import FreeEnergyCurve, free_energy_curve
from jslt.evidence.wbic import estimate_wbic, wbic_curve
from jslt.llc.estimate import estimate_llc
from jslt.posteriors.builders import Posterior, local_posterior, log_posterior, tempered_posterior
from jslt.posteriors.priors import Prior, normal_prior, uniform_prior
from jslt.samplers.full_batch import HMC, MALA, MCLMC, NUTS
from jslt.samplers.kinetic import KineticLangevin
from jslt.samplers.protocol import Info, Sampler
from jslt.samplers.sgld import SGLD, RMSpropSGLD
from jslt.samplers.sgnht import SGNHT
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
    "Info",
    "KineticLangevin",
    "Posterior",
    "Prior",
    "Problem",
    "Profile",
    "RMSpropSGLD",
    "Sampler",
    "estimate_llc",
    "llc_profile",
    "local_posterior",
    "log_posterior",
    "normal_prior",
    "plot_diagnostics",
    "run_chains",
    "tempered_posterior",
    "to_datatree",
    "uniform_prior",
]
