"""Every number that trades speed, memory or accuracy. None of them can make an answer wrong.

Costs are seconds on one core of a typical machine. They decide between exact and approximate methods. Without
a time limit, work is counted in them instead of being timed, so that a run repeats exactly.
"""

# Steps. A shard pauses after each, so each must take well under the half second that a limit may be overrun by.
TREE_WORK_PER_STEP = 2**24
TREE_WORK_PER_PIECE = 2**28  # A clique with more work is contracted in pieces.
TREE_WORK_FOR_THREADS = 2**21  # Waking a thread costs about as much as this.
LEAST_WORK_PER_SHARE = 2**14  # Of a clique, for one call from Python to be worth making.
SAMPLES_PER_STEP = 2**16
CLUSTER_WORK_PER_STEP = 2**24
UPDATES_PER_STEP, LOOPY_WORK_PER_STEP = 2**18, 2**24
VARIABLES_DECODED_PER_STEP = 2**16
CALLBACK_WORK = 5000  # What calling a kind that is written in numpy counts as.
UPDATES_PER_FREE_STEP = 20_000  # Between pushes to peers in an asynchronous run.
CASE_WORK_PER_STEP = 2**26
SECONDS_PER_COMMAND = 0.25  # Of rounds. Limits are looked at, and snapshots taken, between commands.
SLICE_SECONDS_PER_BATCH = 2.0  # What a lost actor costs.
SEARCH_SECONDS_PER_STEP, MOVE_SECONDS_PER_STEP = 0.02, 0.005
FACTORS_WORTH_A_KERNEL = 2**14  # Fewer are scored or checked in less time than it takes to load one.
VARIABLES_AT_ONCE, FACTORS_AT_ONCE, ENTRIES_AT_ONCE = 2**20, 2**20, 2**17  # Keeps temporary arrays small.
WORK_PER_UPDATE = 20  # Table entries that the simulator charges as one message update.

# Time.
AUTO_SECONDS = 180.0  # What `auto` spends on an exact answer when there is no time limit.
UNTIMED_SECONDS = 10.0  # The most that it then spends on join graphs or local search,
CHEAP_SECONDS = 0.5  # and what it spends on them once it has a converged answer; twice that for a small MAP.
# Loopy propagation comes first. If it does not converge it gives way after the more of so many rounds and seconds.
# Where max-sum converges at all it mostly does so early, and local search finds a better assignment anyway.
FIRST_SUM_PRODUCT, FIRST_MAX_SUM = (200, 8.0), (25, 0.4)
LAST_MAX_SUM = 60, 8.0  # If TRW-S does not converge either.
FIRST_SHARE, FIRST_SECONDS = 0.05, 1.0  # Under a time limit it gets the larger, up to half of what is left.
UNSETTLED_SECONDS_PER_END, UNSETTLED_SECONDS_PER_ENTRY = 1.2e-7, 2e-9  # Of a round of such a run.
SLICED_SECONDS = 3600.0  # The longest that a sliced run may take when nothing else limits it.
GRACE_SECONDS = 0.2  # For a first approximate answer, when an exact run was stopped with nothing to show.
FINISHING_SHARE = 0.02  # Of a time limit, kept for assembling the result.
WORTH_MENTIONING = 86_400.0  # A longer time limit is not suggested.

# The cost of a tree.
TREE_SECONDS_PER_WORK, TREE_SECONDS_PER_MESSAGE_ENTRY, TREE_SECONDS_PER_BYTE = 2e-10, 2e-9, 8e-10
PLANNING_SECONDS_PER_END, PLANNING_BYTES_PER_END = 6e-7, 100  # For each variable of each factor.
MOST_KEPT_MESSAGE_ENTRIES = 2**24  # Past this, a pass that only collects reuses the memory of spent messages.
CLIQUE_SECONDS_PER_ENTRY = 4e-9  # All of those together, for ranking orders before they have a tree.
SLOWDOWN_IN_LOGS = 30
SECONDS_PER_SLICE = 5e-4
THREADED_SHARE = 0.7  # Of the work on large cliques.
BYTES_PER_NODE = 400
# Running such a tree costs less than planning a smaller.
CHEAP_ENTRIES, CHEAP_ENTRIES_PER_VARIABLE = 2e5, 200
QUICK_SECONDS = 0.5  # A greedy tree that runs in this time is not worth improving.
# A chunk of cases: enough that its planning costs nothing, and few enough to stream in little memory.
CASES_PER_CHUNK, CELLS_PER_CHUNK = 2**14, 2**21
BYTES_PER_CASE_CELL = 256  # Its copies on the way to a file take about half of this.
CHUNKS_READ_AHEAD = 8  # Of a stream of cases, so that the first do not use up a time limit.
# Cases that a method answers one at a time. Each thread has the whole memory limit, but in this time it cannot
# touch more than so many bytes. On a smaller model, threads would mostly wait for the interpreter lock.
CASE_SECONDS_PER_STEP, LONGEST_SHARED_CASE, BYTES_PER_SHARED_CASE = 0.2, 0.7, 2**30
LEAST_CASES_PER_THREAD, LEAST_ENTRIES_FOR_CASE_THREADS = 8, 10_000
MOST_ELIMINATIONS = 8  # For more variables, passing back down the tree is quicker.
MODELS_KEPT, MOST_KEPT_MODEL_ENTRIES = 4, 2**17  # The latest small models keep their plans for new engines.
LAYOUTS_KEPT, SEARCHES_KEPT = 16, 4

# Trees that a kernel plans for each case. It cannot pause within a case, and a larger one gains from threads.
MOST_BUCKET_ENTRIES, MOST_BUCKET_WORK, MOST_BUCKET_ENDS = 2**25, 2**27, 200_000
MOST_DEFERRED_ENTRIES = 2**29  # Of the whole model's tree. Any case's log Z then takes a few seconds at most.
LEAST_DEFERRED_ENTRIES = 2**15  # For a single query, which on a smaller model is mostly spent in Python.
# A larger joint is quicker on a tree that holds it in a clique.
MOST_JOINT_ENTRIES, MOST_JOINT_ENTRIES_PER_CASE = 2**12, 2**18
SMALL_MODEL_ENTRIES = 5000  # In all its factors. Running its whole tree takes less than commanding a shard.
GREEDY_ENTRIES_PER_END = 1200  # Trying a greedy rule takes as long as half so many entries do.
GREEDY_SECONDS_FOR_BUCKETS = 0.01  # For the order of the whole model, which each case starts from.
CASE_SHARES_PER_THREAD = 16  # So that slow cases, or a busy core, leave no thread waiting for long.
BUCKET_WORK_PER_END, BUCKET_BYTES_PER_END = 300, 600

# Forests.
# Variables. The junction tree answers a smaller forest in a few milliseconds, reuses its messages in the next
# query, and needs no more kernels compiled.
LARGE_FOREST = 2048
# Variables. Cutting a larger one among actors takes longer than answering it on one.
FOREST_KEPT_WHOLE = 50_000
FOREST_ENTRIES_FOR_THREADS = 100  # Of the average table. Smaller ones take less time than sharing them out.
CHAIN_ENTRIES_FOR_THREADS = 25  # A chain's halves need no sharing out.
WORK_PER_OWN_ENTRY, WORK_PER_EXP = 3, 4  # An entry costs more if its table is not shared, or if it is a log.
FOREST_ROW_WORK_FOR_THREADS = 2**20  # Entries in a group of unary factors.
VARIABLES_PER_CASE = 1000  # With fewer cases than this asks for, planning a tree for them does not pay.
# A bucket costs over ten times a forest's step, so pruning must spare the rest.
NEEDED_SHARE_FOR_BUCKETS = 0.1
BUCKETS_PER_FOREST_QUERY = 3000  # They take as long as the Python around a forest's passes.
MOST_UNUSED_STATES = 64  # Of an observed leaf. Past this, as with words, each query lays its blocks out.
FOREST_SECONDS_PER_END, FOREST_BYTES_PER_END = 2e-8, 40

# Factor kinds.
SMALL_TABLE = 64  # A kind with no more entries is written out whole, with no hidden variables.
SECONDS_PER_PIECE, KIND_SECONDS_PER_ENTRY = 3e-5, 4e-8  # To decompose a kind, and to write one out.
SHARE_FOR_EXPANDING = 0.3  # Of the time and the memory, so that some is left to use the tables.

# Greedy orders.
GREEDY_SECONDS, GREEDY_SECONDS_ALONE = 0.05, 2.0  # When a better search may follow, and when none does.
SEARCH_SHARE_OF_RUN = 0.3  # Searching longer than this share of the run rarely pays.
GREEDY_SHARE_OF_LIMIT = 0.25  # Of the time left. Up to three such searches come before an approximate method.
PROBES_PER_STEP, SECONDS_PER_PROBE = 2**20, 1e-8  # Of the moral graph's edges.
HOPELESS = 1e6  # Searching does not gain this factor over the plain rules.
FIRST_LENIENCY = 0.25  # A first tree is only used if it is quick, so a hopeless order need not be finished.
LENIENCY = 2.0  # Lets min-fill finish on any grid that is searched, since mini-buckets need its order.
# Between them, a bound on the width is quicker than a greedy rule.
FEW_MORAL_EDGES, MANY_MORAL_EDGES = 5_000, 2e6
LARGE_GRAPH, SAMPLED_VARIABLES = 20_000, 5_000  # One region of a larger graph is tried first.

# The search for an order. It prepares in Python, so it takes only models that are quick to prepare.
MOST_FACTORS, MOST_ENTRIES = 10**6, 3e7
MOST_VARIABLES, MOST_VARIABLES_FOR_MAP = 10_000, 100_000
SETUP_SECONDS_PER_FACTOR, SETUP_SECONDS_PER_ENTRY, SETUP_BYTES_PER_ENTRY = 2e-5, 2e-7, 48
MOST_SETUP_SECONDS, SIMPLIFIED_AT_ONCE = 5.0, 2**20  # The latter is entries, between looks at the clock.
UNNOTICED_BYTES = 2**22  # Planning may always take this much: Python's own memory varies by more.
SEARCH_SHARE_OF_LIMIT, UNTIMED_SEARCH_SECONDS = 0.3, 15.0
TRIAL_SHARE = 0.05  # Of the search's time, spent before judging whether the limit is within reach.
SECONDS_TO_FIT = 1.0  # Spent even on a quick tree, if it cannot be sliced to fit the memory.
FIRST_ANNEALING_SECONDS, ANNEALING_GROWTH = 0.08, 1.6
HOTTEST = (0.5, 0.2, 1.0, 0.3)  # Starting temperatures, taken in turn because no one suits every graph.
MOST_CHAINS = 8
MOST_ANNEALED_FACTORS, MOST_VARIABLES_FOR_BUCKETS = 100_000, 5_000
SETTLED_DEGREE = 3  # Steps with so few neighbours, as have all below them, are not annealed.
MOST_ANNEALED_VARIABLES = 1500
MESSAGE_COST = 2.0  # An entry of a message, against an entry of a product.
COLDEST, TEMPERATURES, ROTATIONS_PER_CALL = 0.04, 60, 10**6
COOL, FLOOR_SHARE = 0.2, 0.1  # Once cool, cheap nodes rotate almost freely, to make way for the costly ones.
MOST_SIMPLIFYING_ROUNDS, MOST_PRUNINGS = 30, 50  # Stopping early is sound, and bounds a long chain's cost.

# Cutset conditioning.
MOST_SLICES, MOST_SAMPLED_SLICES = 2**16, 2**30
WORTH_SLICING_SECONDS = 1.0  # From here, a tree that fits is tried in slices too: they may be quicker.
# An estimate may be this far over the time left, because an overrun still leaves an answer. Half of many
# slices leave a good one.
OPTIMISM, OPTIMISM_IN_SLICES, MANY_SLICES = 1.25, 1.8, 32
HOPELESS_PACE = 4.0  # A run that is heading for this multiple of the time left gives up.
FAIR_SAMPLE, SAMPLED_REACH = 150, 1e5  # Slices to have time for, and how far past the limit a tree may be.
SHARE_BEFORE_SAMPLING, SHARE_TO_JUDGE_SAMPLING = 0.15, 0.3
USUAL_SAMPLING_ERROR, USELESS_SAMPLING_ERROR = 0.1, 0.6

# Join graphs.
FIRST_BOUND, LARGEST_BOUND = 2**6, 2**24  # Entries of a cluster.
BOUND_GROWTHS = (16, 8, 4, 2)  # The largest that fits is taken.
CLUSTERS_TRIED = 32  # For each table of a bucket, so that a hub does not cost its degree squared.
JOIN_SECONDS_PER_FACTOR, JOIN_SECONDS_PER_WORK = 1e-5, 1.2e-9  # To lay a graph out, and to run it.
STEP_SHARE = 0.03  # Of the time allowed, the most that one bucket may take: it cannot be interrupted.
BOUND_PASSES, SHARE_FOR_BOUNDS = 6, 0.2
LEAST_ROUNDS, USUAL_ROUNDS = 3, 20
# Dampings, with the rounds allowed without halving the residual.
JOIN_LADDER = ((0.0, 8), (0.5, 8), (0.8, 40))
NEARLY_SETTLED = 1e-3  # A larger graph with this residual beats a smaller one that converged.
FORGETTING = 2.5  # How fast earlier disagreements between graphs fade from the error estimate.

# The search for the best assignment.
UNTIMED_LANES = 2  # Whatever the cores, so that an answer does not depend on them.
FIRST_TURN, LONGEST_TURN = 0.002, 0.5  # Seconds between exchanges of the best assignment.
MAP_PATIENCE = 2.0  # Without a time limit: seconds with no gain, beyond as many as the last gain took.
NARROW_GAP = 2e-3  # Per free variable. Within it, a search that has converged goes on only while it is cheap.
# On a larger model `auto` searches only briefly, unless a time limit asks for more: on spin glasses, ten times as long
# gains about a thousandth of the score.
MOST_VARIABLES_FOR_LONG_SEARCH, BRIEF_SECONDS_PER_VARIABLE = 2500, 5e-5
SHARE_FOR_ELIMINATION, ELIMINATION_SECONDS_PER_VARIABLE, LARGEST_ELIMINATED_BUCKET = 0.1, 1e-4, 2**10
TRWS_SECONDS_PER_ENTRY, TRWS_SECONDS_PER_SLOT, BUCKET_SECONDS_PER_WORK = 2e-9, 4e-8, 7e-10
SEARCH_SECONDS_PER_UPDATE = 2e-8
SHARE_FOR_TRWS, SHARE_FOR_BUCKETS = 0.15, 0.45
TRWS_ROUNDS_PER_BOUND, MOST_MOMENTUM = 5, 0.95
SETTLING_SECONDS = 0.04  # A brief search goes on by so much at a time, while TRW-S has yet to converge.
TRWS_ROUNDS_TO_POLISH = (1, 11, 51, 201)  # Ever more rarely, as its assignments change less.
MAP_BOUND_PASSES, MAP_BOUND_GROWTH = 4, 8
WORTHWHILE_GAIN = 0.02  # The share of the gap that a costly graph must close, for a larger one to be tried.
MOVE_SECONDS_PER_OFFER, MOVE_SECONDS_PER_ENTRY, MOVE_SECONDS_PER_CALL = 5e-9, 2.8e-9, 4e-5
FIRST_SWEEPS, SHARE_PER_PROPOSAL = 20, 0.03
RESTART_PATIENCE = 0.08  # The share of the time so far that may pass with no gain, beyond what the last took.
DECODINGS = 12
MOST_MOVED_VARIABLES = 2**14  # At once. More would miss the cache, and take seconds.
SMALL_BUCKET, LARGEST_BUCKET, MOST_MESSAGE_ENTRIES = 2**7, 2**13, 2**23  # Of large-neighbourhood moves.

# The search for marginal MAP.
# Larger tables slow the search for the first assignment by more than they guide it.
LARGEST_SUMMED_BUCKET = 2**6
# The former if the search for it goes on beside the windows.
SHARE_FOR_FIRST_MAP, SHARE_FOR_ONLY_MAP = 0.15, 0.3
# Where each score is a hard query: the share for the first, the longest exact one without a time limit, the margin
# of the time that is kept back for more, and their number.
SHARE_FOR_FIRST_SCORE, EXACT_SCORE_SECONDS, SCORING_MARGIN, MOST_HARD_SCORES = 0.3, 30.0, 1.3, 2
FIRST_WINDOW = (32, 4)  # Its variables, and how many of them are maximised.
WINDOW_SPREADS = (1, 1, 2, 4)  # Those are drawn from so many times as many.
WINDOW_GROWTH, WINDOW_SHRINKING = 0.25, 3  # Steps in the logs of those two numbers: one down is so many up.
# Each size gives way once no variable gains in so many.
WINDOW_ENTRIES, WINDOW_VISITS = (2**15, 2**18, 2**21), 3
KICKS, KICK_TEMPERATURES = 20, (0.5, 20.0)
WINDOW_TURN, PROPOSAL_TURN = 0.1, 0.2
POOL_SIZE, FEWEST_PARENTS, MOST_PARENTS, MOST_RECOMBINED_ENTRIES = 24, 3, 12, 2**20
PARENTS_GAINED = 0.3  # After a recombination that fits. One that does not loses a parent.
WINDOW_SECONDS_PER_WORK, WINDOW_SECONDS_PER_CALL = 5e-10, 2e-4
CONTRACTING_SECONDS, CONTRACTING_SECONDS_PER_END, RESTORING_SECONDS_PER_VARIABLE = 2e-3, 5e-7, 1e-5

# Loopy propagation.
LOOPY_SECONDS_PER_MESSAGE, LOOPY_SECONDS_PER_WORK = 2e-8, 5e-10  # Of a pass on the general kernel, at best.
LEAST_PASSES, FINISHING_PASSES = 4, 5  # Their cost, of a run of one round and of the work after the last.
WATCHED_SHARE = 0.2  # The last part of a run that may fail is watched, to tell oscillation from drift.
# A smaller graph stays with synchronous rounds, which give the same numbers in every placement.
MANY_MESSAGES, QUICK_ROUNDS = 50_000, 20
MESSAGES_WORTH_A_TRIM = 2**24  # Laying out so many leaves some 60 MB that malloc would keep.
# Schedules and dampings, with the rounds allowed without halving the residual. A little damping ends the flicker of
# bipartite graphs.
LARGE_LADDER = (("frontier", 0.0, 12), ("frontier", 0.1, 60), ("frontier", 0.4, 40))
# On frustrated grids damped `residual` converges twice as often as any other schedule, but the damping that
# works differs from grid to grid. These dampings take turns, each with its rounds of patience.
RESIDUAL_LADDER = ((0.6, 60), (0.3, 40), (0.8, 80), (0.0, 10))
# Where few messages move, those rounds are shorter: they visit each of them about so many times.
VISITS_PER_SHORT_ROUND, SHORTEST_ROUND, MOST_SHORTENING = 4, 1024, 64
# After so many for each of `max_rounds`, the default gives up on an oscillation that keeps this share of its size.
SHORT_ROUNDS_PER_ROUND, HOPELESS_SHRINKING = 2, 0.9
# A belief moves by the sum of its messages' moves. Settling messages this far below the tolerance costs fewer
# updates than the failed convergence checks that it spares.
SETTLING_MARGIN = 0.25
TIGHTENING = 0.9  # Of a queue's threshold, towards that margin, after each such check.
FRONTIER_TIGHTENING = 0.8  # The same for a frontier. A larger step would set the whole graph moving again.
# With so few shared variables for each message, stale news costs less than waiting for peers after every pass.
LEAST_ENDS_PER_THREAD = 2**18  # For a schedule that needs a shard for each thread.
THIN_CUT, PASSES_PER_THIN_EXCHANGE = 0.005, 4
# With so many messages into variables that no peer has, a shard multiplies those out while its envelopes travel.
# That is about this share of a round.
LEAST_MESSAGES_TO_OVERLAP, VARIABLES_SHARE = 2**18, 0.35
# Updates in a given order are shared among threads in stages. A bin of one takes about 10 microseconds.
LEAST_BATCH_WORK_PER_THREAD, WORK_PER_BIN, LEAST_GAIN_OF_STAGES = 2**19, 2**13, 1.25
DENSE_BATCH = 0.15  # Above this share of the messages, a parallel batch is quicker as part of a whole round.
DENSE_FRONTIER = 0.15  # Above this share of moving messages, nearly all factors are beside one.
# A frontier is small if two rounds update less than this share. So many such rounds cost about as much as a check.
ENDING_FRONTIER, ENDING_ROUNDS = 0.02, 12
FRONTIER_STEPS = 16  # In a round, however few messages they update.
# A larger queue misses the cache at every update, so it is cut into regions. The slack is in eighths of an octave.
MOST_MESSAGES_IN_ONE_QUEUE, MESSAGES_PER_REGION, MOST_REGIONS, REGION_SLACK = 2**19, 2**12, 2**9, 24
ROUNDS_WITH_SLACK = 12
# Threads take ranges of regions. One thread serves those that lie beside several, which may be up to this share.
MOST_QUEUE_PARTS, LEAST_REGIONS_PER_PART, MOST_BETWEEN_PARTS = 16, 16, 0.15
MOST_ROWS_IN_LANES = 2**13  # Eight larger tables would not fit the cache together.
# Work counts the operations on vectors. Chunks are small enough to even out, and large enough to claim cheaply.
BINARY_PAIR_WORK, WORK_PER_CHUNK, LEAST_WORK_PER_THREAD = 16, 2**12, 2**13
# A large shard is checked in sections, unless the factors that lie beside several would multiply the work by more.
MESSAGES_PER_SECTION, MOST_WORK_IN_SECTIONS = 2**20, 2.0
NEAR_IDS = 64  # The processor foresees steps this small from one factor's variables to the next one's.
# A smaller graph fits the cache however its ids lie. Within a window, the order of the variables is free.
LEAST_ENDS_TO_RENUMBER, VARIABLES_PER_WINDOW = 2**15, 2**10
# A walk that goes on from a hub soon reaches everything. One with this share of the variables in its front has found
# no locality.
MOST_DEGREE_FOLLOWED, WIDEST_FRONT = 256, 0.125
MOST_ROUNDS_IN_BULK = 50  # A case that needs more is run by itself, where its schedule can adapt.
LOOPY_CASE_WORK_PER_STEP = 2**27
MOST_STAGES = 1000  # Past this many exchanges a round, shards sweep side by side instead of in sequence.
MOST_FORESTS = 16
CAREFUL_DECODING_TURNS = 64  # Per shard. After these, a shard decides all that it has left at once.
RANGES_ARE_FINE = 0.005  # A cut this small, as on a grid in memory order, leaves METIS nothing to win.
MOST_ENDS_CUT_TWICE = 2**16  # Two runs of METIS that agree take less time than starting a process for one.

# Fitting a belief network.
CASE_BYTES_IN_MEMORY = 2**22  # Further cases wait in a temporary file between iterations.
RESTARTS_FROM_SYMMETRY = 5  # On hidden Markov models, about 4 in 10 such starts end at a poor optimum.
SECONDS_BETWEEN_REPORTS = 1.0  # Within an iteration.

BYTES_PER_PROCESS = 300 * 2**20  # Python, its libraries, and one part of a store being read or written.

# Fitting couplings.
ROUNDS_PER_EM_STEP = 3  # Couplings and messages settle together, so neither waits for the other.
TRIAL_TOLERANCE, TRIAL_ROUNDS = 1e-3, 80  # Couplings under which propagation takes longer are passed over.
FOLDS = 5
ENOUGH_LABELS = 400  # Of a state. Scoring more would hardly change what is chosen.
MOST_NEIGHBOUR_ENTRIES = 2**21  # What the driver holds of the scored nodes' edges.

# Snapshots.
LEAST_SNAPSHOT_SECONDS, MOST_SNAPSHOT_SECONDS = 1.0, 60.0  # Between them, unless saving is too slow for that.
SNAPSHOT_SHARE = 0.04  # Of the run time: the most that saving takes, and about the most that a loss undoes.
SAVED_MESSAGES_PER_SECOND = 2e7  # A guess, until it has been measured.
SECONDS_UNNOTICED = 0.2
MOST_LOSSES_IN_A_ROW = 5  # Of actors, with no progress saved between them.


# Loopy propagation on a GPU.
GPU_WORK_PER_STEP = 2**35  # Some tens of milliseconds.
MOST_GPU_SCORED_RANGE = 1e3  # Of the mean table. Scaling a wider one loses digits that a score should have.
# Ties along a longer path than this are quicker to decide one by one, on the host.
MOST_GPU_DECODING_STEPS = 1024
GPU_SPEED = 20  # At least so many times a core's, on a large graph.
GPU_SERIAL_COST = 2**16  # Of work that one thread must do alone, beside work that all share.
GPU_WAVES = 4  # A launch has at most so many times the threads that can run at once.
GPU_SCRATCH_BYTES, GPU_CASE_BYTES = 2**27, 2**30  # For all threads; for all the cases of a step.
# A kernel for one shape takes a second or two to compile, and a launch in every round.
LEAST_FACTORS_FOR_GPU_KERNEL, LEAST_FACTORS_FOR_GPU_CASE_KERNEL = 1024, 32
# A graph with so many times that number of factors also gets kernels for its smaller groups, if they are few.
LARGE_GPU_GRAPH, MOST_ODD_GPU_KERNELS = 32, 6
# Of a table with a kernel of its own in logs. Each entry adds a few hundred instructions.
MOST_ENTRIES_IN_GPU_LOGS = 16
LEAST_ENTRIES_FOR_GPU_SLICES = 128  # Of a table that a warp may share.
GPU_STATE_COSTS = 10, 14  # A thread's work for a factor's state, in table entries: alone, and in a warp.
MOST_ROWS_FOR_GPU_SLICE = 256  # Larger slices leave room in the scratch for few threads.
MOST_ROWS_IN_GPU_THREAD = 64  # The driver sets a thread's own arrays aside for every thread that could run.
