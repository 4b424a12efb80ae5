//! What users can ask of a site, apart from how the request arrives.
