/** All the tests, in one process, against the daemon at WARMFORK_URL. */

import "./archives.mjs";
import "./cells.mjs";
import "./commands.mjs";
import "./files.mjs";
import "./lifetimes.mjs";
import "./retries.mjs";
