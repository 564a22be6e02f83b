"""Precision on 20 Newsgroups at `FRACTIONS`, read from Glover's (2016) plot to about ±0.003."""

PRECISION = {
    "docnade": ".588 .575 .558 .529 .481 .364 .180",
    "adm": ".561 .547 .522 .475 .403 .272 .143",
    "adm_ae": ".518 .504 .484 .449 .388 .268 .136",
    "dae": ".482 .469 .435 .372 .294 .198 .115",
}
