"""Which distribution an import name comes from."""

from __future__ import annotations

import sys

# Modules of some Python from 3.9 on that the server's own may lack, since a sandbox's version can differ.
_OTHER_VERSIONS = """
    __main__ aifc annotationlib asynchat asyncore audioop binhex cgi cgitb chunk compression crypt distutils
    formatter imghdr imp lib2to3 mailcap msilib nis nntplib ossaudiodev parser pipes profiling smtpd sndhdr
    spwd sunau symbol telnetlib test uu xdrlib
"""
_STANDARD = {name.lower() for name in sys.stdlib_module_names} | set(_OTHER_VERSIONS.split())

# Keys are in lower case. The longest dotted prefix wins.
_DISTRIBUTIONS = {
    "attr": "attrs",
    "bio": "biopython",
    "bs4": "beautifulsoup4",
    "cairo": "pycairo",
    "crypto": "pycryptodome",
    "cryptodome": "pycryptodomex",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "discord": "discord-py",
    "dns": "dnspython",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "fitz": "pymupdf",
    "git": "gitpython",
    "github": "pygithub",
    "google.api_core": "google-api-core",
    "google.auth": "google-auth",
    "google.genai": "google-genai",
    "google.generativeai": "google-generativeai",
    "google.oauth2": "google-auth",
    "google.protobuf": "protobuf",
    "google.rpc": "googleapis-common-protos",
    "googleapiclient": "google-api-python-client",
    "grpc": "grpcio",
    "imblearn": "imbalanced-learn",
    "jose": "python-jose",
    "jwt": "pyjwt",
    "magic": "python-magic",
    "markdown_it": "markdown-it-py",
    "mpl_toolkits": "matplotlib",
    "mpl_toolkits.basemap": "basemap",
    "mysql.connector": "mysql-connector-python",
    "nacl": "pynacl",
    "odf": "odfpy",
    "openssl": "pyopenssl",
    "opentelemetry": "opentelemetry-api",
    "opentelemetry.sdk": "opentelemetry-sdk",
    "pdfminer": "pdfminer-six",
    "pil": "pillow",
    "pkg_resources": "setuptools<81",
    "pptx": "python-pptx",
    "psycopg2": "psycopg2-binary",
    "pylab": "matplotlib",
    "pywt": "pywavelets",
    "ruamel.yaml.clib": "ruamel-yaml-clib",
    "serial": "pyserial",
    "shapefile": "pyshp",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "skopt": "scikit-optimize",
    "slugify": "python-slugify",
    "socks": "pysocks",
    "speech_recognition": "speechrecognition",
    "umap": "umap-learn",
    "web.py": "web-py",
    "websocket": "websocket-client",
    "yaml": "pyyaml",
    "z3": "z3-solver",
    "zmq": "pyzmq",
}

# Namespaces that many distributions share, and how many parts of a dotted name make up a distribution's.
_NAMESPACES = {
    "azure": 2,
    "azure.ai": 3,
    "azure.keyvault": 3,
    "azure.mgmt": 3,
    "azure.storage": 3,
    "backports": 2,
    "collective": 2,
    "dogpile": 2,
    "flufl": 2,
    "google.cloud": 3,
    "jaraco": 2,
    "oslo": 2,
    "plone": 2,
    "repoze": 2,
    "ruamel": 2,
    "sphinxcontrib": 2,
    "zc": 2,
    "zope": 2,
}


def distribution_of(module: str) -> str | None:
    """Return the requirement that provides a dotted module, or None for the standard library."""
    parts = module.lower().split(".")
    if parts[0] in _STANDARD:
        return None
    for length in range(len(parts), 0, -1):
        prefix = ".".join(parts[:length])
        if prefix in _DISTRIBUTIONS:
            return _DISTRIBUTIONS[prefix]
        if prefix in _NAMESPACES:
            return "-".join(parts[: _NAMESPACES[prefix]])
    return parts[0]
