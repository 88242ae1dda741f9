"""Credit a user with a payment, as your payment webhook would. A repeated id counts once."""

import argparse
import os

from executionkit_integrations import CostTracker

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("user")
parser.add_argument("amount")
parser.add_argument("payment_id")
options = parser.parse_args()

shop = CostTracker(name="shop", store=os.environ["STORE"])
user = shop.child(options.user, max_cost=0)
user.credit(options.amount, id=options.payment_id)
print(user)
shop.close()
