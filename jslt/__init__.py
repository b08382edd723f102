"""Singular learning theory on JAX."""

from jslt import zoo
from jslt.algebra.rlct import rlct
from jslt.chains.run import Chains, run_chains
from jslt.data.losses import in_bfloat16
from jslt.data.masks import select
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
from jslt.geometry.dimension import effective_dimension
from jslt.geometry.eigenpairs import top_eigenpairs
from jslt.geometry.matrices import empirical_fisher, fisher, gauss_newton, hessian
from jslt.geometry.posterior import posterior_dimension
from jslt.geometry.products import dense_matrix
from jslt.geometry.report import dimension_report
from jslt.geometry.spectra import regularity, spectral_density, trace
from jslt.geometry.volume import volume_scaling
from jslt.llc.estimate import estimate_llc
from jslt.llc.refined import refined_llcs
from jslt.posteriors.builders import Posterior, local_posterior, log_posterior, tempered_posterior
from jslt.posteriors.priors import Prior, normal_prior, uniform_prior
from jslt.responses.influence import influence, observe
from jslt.responses.susceptibility import susceptibilities
from jslt.samplers.full_batch import HMC, MALA, MCLMC, NUTS
from jslt.samplers.kinetic import KineticLangevin
from jslt.samplers.protocol import Info, Sampler
from jslt.samplers.sgld import SGLD, RMSpropSGLD
from jslt.samplers.sgnht import SGNHT
from jslt.training.checkpoints import llc_over_checkpoints
from jslt.training.fixed_cost import fixed_cost_llc
from jslt.training.monitor import Monitor
from jslt.workflows.export import to_datatree
from jslt.workflows.pictures import plot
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
    "Monitor",
    "Posterior",
    "Prior",
    "Problem",
    "Profile",
    "RMSpropSGLD",
    "Sampler",
    "compare",
    "dense_matrix",
    "dimension_report",
    "effective_dimension",
    "empirical_fisher",
    "estimate_llc",
    "estimate_local_wbic",
    "estimate_wbic",
    "fisher",
    "fit_learning_coefficient",
    "fixed_cost_llc",
    "free_energy_curve",
    "gauss_newton",
    "hessian",
    "in_bfloat16",
    "influence",
    "llc_over_checkpoints",
    "llc_profile",
    "local_free_energies",
    "local_posterior",
    "local_wbic_curve",
    "log_posterior",
    "normal_prior",
    "observe",
    "plot",
    "plot_diagnostics",
    "posterior_dimension",
    "refined_llcs",
    "regularity",
    "rlct",
    "run_chains",
    "select",
    "singular_bic",
    "spectral_density",
    "susceptibilities",
    "temperature_curve",
    "tempered_posterior",
    "to_datatree",
    "top_eigenpairs",
    "trace",
    "uniform_prior",
    "volume_scaling",
    "wbic_curve",
    "zoo",
]
