version: 1
queues:
- path: .\jobs
  ack_timeout: 300.0
  retry_delay: 1.5
  security:
    owner: administrator
    group: group:waypost:admins
    access:
    - principal: administrator
      rights: full
    - principal: everyone
      rights: get-permissions, get-properties, send
    - principal: anonymous
      rights: send
    - principal: machine:.
      rights: receive, get-permissions, get-properties
    audit: []
- path: .\orders
  label: Orders é
  transactional: true
  journal: true
  security:
    owner: administrator
    group: group:waypost:admins
    access:
    - principal: administrator
      rights: full
    - principal: everyone
      rights: get-permissions, get-properties, send
    - principal: anonymous
      rights: send
    - principal: machine:.
      rights: receive, get-permissions, get-properties
    audit:
    - principal: bob
      rights: peek
- path: .\prices
  base_priority: -2
  multicast_address: 234.1.1.1:8001
  security:
    owner: administrator
    group: group:waypost:admins
    access:
    - principal: administrator
      rights: full
    - principal: everyone
      rights: get-permissions, get-properties, send
    - principal: anonymous
      rights: send
    - principal: machine:.
      rights: receive, get-permissions, get-properties
    audit: []
- path: .\private$\notes
  quota_kib: 99
  multicast_address: 234.1.1.2:8001
  max_attempts: 1
  security:
    owner: administrator
    group: group:waypost:admins
    access:
    - principal: administrator
      rights: full
    - principal: everyone
      rights: get-permissions, get-properties, send
    - principal: anonymous
      rights: send
    - principal: machine:.
      rights: receive, get-permissions, get-properties
    audit: []
