"use strict";

/** Turns a title into a part of a URL: "Hello, Wörld!" gives "hello-world". */
module.exports = function slugify(title) {
  const unaccented = title.normalize("NFD").replace(/[\u0300-\u036f]/g, "");
  return (unaccented.toLowerCase().match(/[a-z0-9]+/g) ?? []).join("-");
};
